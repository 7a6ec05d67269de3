"""From a URL to a manifest of row groups, and from a row group's number to its columns."""

from petastorm_repeat._store.dataset import ParquetDataset
from petastorm_repeat._store.filters import Filters
from petastorm_repeat._store.listing import DataFile, Listing, list_dataset
from petastorm_repeat._store.manifest import Manifest, load_manifest
from petastorm_repeat._store.urls import resolve

__all__ = [
    "DataFile",
    "Filters",
    "Listing",
    "Manifest",
    "ParquetDataset",
    "list_dataset",
    "load_manifest",
    "resolve",
]
