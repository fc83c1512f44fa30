name: shop
version: 1.0.0
config-version: 2
profile: shop

flags:
  send_anonymous_usage_stats: false

vars:
  # The fit learns from the orders up to this one. Later ones are scored against it.
  last_training_order: 6000
