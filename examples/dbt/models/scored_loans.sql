-- depends_on: {{ ref('risk_versions') }}
WITH applications AS (SELECT * EXCLUDE (risk) FROM {{ ref('loans') }})
SELECT loan_id, prediction, probability FROM risk_predict('applications')
