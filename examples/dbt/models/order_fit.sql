-- One row for each store. It is fitted once, and again on --full-refresh.
{{ config(materialized="incremental") }}

{% if is_incremental() %}
select * from {{ this }} where false
{% else %}
with training as (
    select * from {{ source("shop", "orders") }} where order_id <= {{ var("last_training_order") }}
)
select * from {{ duckoutlier.fit("training", group_by="store") }}
{% endif %}
