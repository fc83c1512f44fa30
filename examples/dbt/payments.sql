-- Made-up payments, about 200 on each of the last 60 days. Two days ago, half were lost.
CREATE OR REPLACE TABLE payments AS
WITH draws AS (
    SELECT
        payment_id,
        list_transform(range(4), lambda i: md5_number_lower(payment_id || '/' || i) / 2 ^ 64) AS u,
        1 + floor(u[1] * 60)::INTEGER AS days_ago
    FROM range(1, 12001) AS ids(payment_id)
)
SELECT
    payment_id,
    current_date - days_ago AS paid_on,
    ['card', 'cash', 'voucher'][1 + payment_id % 3] AS kind,
    round(20 + 60 * u[2], 2) AS amount,
    round(0.2 + amount * (0.015 + 0.005 * u[3]), 2) AS fee
FROM draws
WHERE days_ago <> 2 OR u[4] < 0.5
ORDER BY paid_on, payment_id;
