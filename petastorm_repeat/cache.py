"""The interface of a reader's cache."""

from petastorm_repeat._engine.cache import CacheBase, NullCache

__all__ = ["CacheBase", "NullCache"]
