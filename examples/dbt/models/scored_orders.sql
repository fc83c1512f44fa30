-- Each run scores only the orders that are new, against the stored fit.
{{ config(materialized="incremental") }}

with new_orders as (
    select * from {{ source("shop", "orders") }}
    {% if is_incremental() %}
    where order_id > (select coalesce(max(order_id), 0) from {{ this }})
    {% endif %}
)
select * from {{ duckoutlier.apply("new_orders", ref("order_fit")) }}
