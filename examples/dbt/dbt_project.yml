name: credit
profile: credit
models:
  +materialized: table
flags:
  send_anonymous_usage_stats: false
