credit:
  target: local
  outputs:
    local:
      type: duckdb
      path: credit.duckdb
