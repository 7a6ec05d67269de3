"""From a URL to a manifest of row groups, and from a row group's number to its columns."""

from petastorm_repeat._sources.layouts.listing import DataFile, Listing, list_dataset
from petastorm_repeat._sources.parquet.filters import Filters
from petastorm_repeat._sources.parquet.manifest import Manifest, load_manifest
from petastorm_repeat._sources.stores.urls import resolve

__all__ = [
    "DataFile",
    "Filters",
    "Listing",
    "Manifest",
    "list_dataset",
    "load_manifest",
    "resolve",
]
