version: 2

sources:
  - name: shop
    schema: main
    tables:
      - name: orders
        data_tests:
          # A few typing errors are normal. More than 1% of the rows stops the build.
          - duckoutlier.no_outliers:
              name: few_odd_orders
              arguments:
                group_by: store
                tolerance: 0.01
          # Any recent one is a warning, and is kept in a table with its reason.
          - duckoutlier.no_outliers:
              name: recent_odd_orders
              arguments:
                columns: [qty, price, weight, shipping]
              config:
                where: order_id > 6000
                severity: warn
                store_failures: true
          # No order may be odd by the stored fit, except in the cells that someone has checked.
          - duckoutlier.no_outliers:
              name: odd_orders_are_checked
              arguments:
                models: ref('order_fit')
                accepted: ref('checked_orders')
                key_columns: order_id

      - name: payments
        data_tests:
          # Yesterday's rows, judged by the days before.
          - duckoutlier.no_outliers:
              name: new_payments_are_usual
              arguments:
                new_rows: paid_on = current_date - 1
                tolerance: 0.02
          # The last three loads: of the whole table, and of each kind of payment.
          - duckoutlier.no_period_outliers:
              name: recent_loads_are_usual
              arguments:
                time: paid_on
                latest: 3
              config:
                severity: warn
                store_failures: true

models:
  - name: clean_orders
    columns:
      - name: price
        data_tests:
          - duckoutlier.no_outliers:
              name: plausible_prices
              arguments:
                method: boxplot
                whisker: 3
