"""Plain-text and tabular descriptions of a model. Start with `model`, which implements `print(model)`."""
