"""Export of a large model as tables and a short query: as a SQL script (`script.py`), or as dbt seeds (`seeds.py`)."""
