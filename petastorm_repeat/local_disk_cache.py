"""The cache behind `cache_type='local-disk'`."""

from petastorm_repeat._engine.disk_cache import LocalDiskCache

__all__ = ["LocalDiskCache"]
