"""Packs of tokens. They are cut as their documents are decoded, so a plan holds only counts."""
