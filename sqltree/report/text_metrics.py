"""Estimation of rendered text widths without loading a font, and line wrapping based on it."""

import re
from unicodedata import combining, east_asian_width

# Upper bounds in ems for Arial, Helvetica and Liberation Sans, which share their metrics.
_GROUP_WIDTHS = {" !',./:;I[\\]fijlt|": 0.28, '"()*-r{}': 0.39, "%@MWm…": 1.02, "w&": 0.73}
_CHARACTER_WIDTHS = {character: width for group, width in _GROUP_WIDTHS.items() for character in group}
_BOLD_WIDTH_FACTOR = 1.12


def _estimate_character_width(character: str) -> float:
    """Return an upper bound on the width of `character`, in ems."""
    if character in _CHARACTER_WIDTHS:
        return _CHARACTER_WIDTHS[character]
    if character.isascii():
        return 0.78 if character.isupper() else 0.59 if character in "<=>+~" else 0.56
    if combining(character):
        return 0
    if east_asian_width(character) in "WF":
        return 1.0 if character <= "\uffff" else 1.3
    return 0.62 if character.islower() and character < "\u0250" else 0.9


def estimate_text_width(text: str, font_size: float, bold: bool = False) -> float:
    """Return an upper bound on the width of `text`, in the unit of `font_size`."""
    return sum(map(_estimate_character_width, text)) * font_size * (_BOLD_WIDTH_FACTOR if bold else 1)


def wrap_text(text: str, font_size: float, max_width: float) -> list[str]:
    """Split `text` into lines no wider than `max_width`. A word is broken only if it alone is wider."""
    lines, line_width = [""], 0.0
    for word in re.findall(r"\S+\s*", text):
        word_pieces = [word] if estimate_text_width(word.rstrip(), font_size) <= max_width else list(word)
        for word_piece in word_pieces:
            if lines[-1] and line_width + estimate_text_width(word_piece.rstrip(), font_size) > max_width:
                lines.append("")
                line_width = 0
            lines[-1] += word_piece
            line_width += estimate_text_width(word_piece, font_size)
    return [line.rstrip() for line in lines]
