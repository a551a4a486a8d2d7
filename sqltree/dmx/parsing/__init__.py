"""The tokenizer and the parser of the mining language."""
