"""The mining language: DMX (Data Mining Extensions) and a short form of it.

`executor` runs a script. `parsing` turns each statement into tokens and, if it is a mining command, into
a syntax node that `commands` executes. `rewriting` turns a query that refers to a model into ordinary SQL.
"""
