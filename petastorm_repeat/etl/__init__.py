"""Making datasets: their metadata and their row-group indexes."""

from petastorm_repeat._schema.indexers import RowGroupIndexerBase
from petastorm_repeat._schema.registry import register_indexer

__all__ = ["RowGroupIndexerBase", "register_indexer"]
