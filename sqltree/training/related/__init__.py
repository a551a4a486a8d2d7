"""Features from related tables: resolve each table, list candidate aggregates, screen them, and compute the best."""
