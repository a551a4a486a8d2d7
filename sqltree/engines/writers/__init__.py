"""Creating and replacing the user's tables and views, with one `RelationWriter` for each engine."""
