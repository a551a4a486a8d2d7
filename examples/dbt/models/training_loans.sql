SELECT * EXCLUDE (loan_id) FROM {{ ref('loans') }} WHERE loan_id % 3 <> 0
