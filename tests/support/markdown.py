"""Code blocks of the documentation."""

import re


def extract_code_blocks(page, language):
    """Return the fenced blocks of `language`, each padded with empty lines to keep its line numbers in `page`."""
    text = page.read_text(encoding="utf-8")
    matches = re.finditer(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in matches]
