-- 10,000 made-up orders, of which three were mistyped. Runs on any DuckDB.
CREATE OR REPLACE TABLE orders AS
WITH draws AS (
    SELECT
        order_id,
        list_transform(range(4), lambda i: md5_number_lower(order_id || '/' || i) / 2 ^ 64) AS u
    FROM range(1, 10001) AS ids(order_id)
),
clean AS (
    SELECT
        order_id,
        ['north', 'south', 'west'][1 + order_id % 3] AS store,
        1 + floor(u[1] * 9)::INTEGER AS qty,
        round(30 + 40 * u[2], 2) AS price,
        round(qty * (0.7 + 0.2 * u[3]), 2) AS weight,
        round(3 + 1.2 * weight + 0.02 * price + u[4], 2) AS shipping
    FROM draws
)
SELECT * REPLACE (
    if(order_id = 1207, price * 100, price) AS price,
    if(order_id = 4410, weight * 1000, weight) AS weight,
    if(order_id = 8022, shipping * 10, shipping) AS shipping
)
FROM clean
ORDER BY order_id;
