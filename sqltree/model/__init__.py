"""The immutable data classes of a trained model, and their JSON format. Start with `model_data`.

Nothing in this package generates or runs SQL.
"""
