"""Export of a model for other tools: as a SQL expression (`expression.py`), a dbt model (`dbt.py`), tables and a query
(`tables/`), or PMML (`pmml/`).
"""
