select columns(lambda name: name not like '%outlier%')
from {{ ref("flagged_orders") }}
where is_outlier is not true
