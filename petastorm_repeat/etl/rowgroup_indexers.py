"""The built-in indexers, for `build_rowgroup_index`."""

from petastorm_repeat._schema.indexers import FieldNotNullIndexer, SingleFieldIndexer

__all__ = ["FieldNotNullIndexer", "SingleFieldIndexer"]
