"""Train a tree on the Palmer penguins (CC0; credited in the README), then use it as plain SQL."""

from pathlib import Path

import duckdb

import sqltree

connection = duckdb.connect()
connection.read_csv(Path(__file__).with_name("penguins.csv")).create("penguins")

db = sqltree.connect(connection)
model = db.train("SELECT * FROM penguins WHERE year < 2009", target="species", exclude=["year"])
print(model, model.describe_node(0), sep="\n\n", end="\n\n")

# From here on sqltree is not needed: the model is an expression.
connection.sql(f"""
    SELECT species, {model.to_sql()} AS predicted, count(*) AS penguins
    FROM penguins WHERE year = 2009
    GROUP BY ALL ORDER BY ALL
""").show()
