"""Export of a model as a PMML 4.4 document. Start with `export_pmml` in `document.py`."""
