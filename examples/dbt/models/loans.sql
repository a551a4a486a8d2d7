SELECT row_number() OVER () AS loan_id, * FROM read_csv('../german_credit.csv')
