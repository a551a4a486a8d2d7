"""Conversion of LightGBM and XGBoost models to sqltree ensembles. Neither library is imported."""
