"""The HTML report: a self-contained page built from aggregated counts, with no rows. Start with `page`."""
