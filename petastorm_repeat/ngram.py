"""Samples made of several consecutive rows."""

from petastorm_repeat._engine.ngram import NGram

__all__ = ["NGram"]
