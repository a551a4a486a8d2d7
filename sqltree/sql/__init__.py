"""SQL generation that knows nothing of trees or connections.

`dialects` has one object per database that writes SQL text; start with `dialects/base.py`. `builders` and
`expressions` construct dialect-independent sqlglot nodes, which `builders.render_sql` converts to text.
"""
