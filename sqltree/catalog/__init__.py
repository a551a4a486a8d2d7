"""The model catalog: saved models as ordinary tables and SQL functions in the user's database.

Start with `store.Catalog`, which reads it. `transaction` writes it, `schema` defines its tables and records,
and `udf` installs each model as SQL functions.
"""
