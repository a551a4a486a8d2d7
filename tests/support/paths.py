"""Locations in the checkout."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PENGUINS = ROOT / "examples" / "penguins.csv"
