-- Every order, judged against the other orders of its store.
{{ config(materialized="table") }}

select * from {{ duckoutlier.detect(source("shop", "orders"), group_by="store") }}
