"""Convert a classification tree to a short, ordered list of rules, as C4.5rules does (Quinlan 1993, chapter 5)."""
