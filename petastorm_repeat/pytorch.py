"""Loaders for PyTorch, in which every loop is whole and exact."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "petastorm_repeat.pytorch needs PyTorch: pip install 'petastorm_repeat[torch]'", name=error.name
    ) from error

from petastorm_repeat._adapters.torch.collate import decimal_friendly_collate
from petastorm_repeat._adapters.torch.dataset import ReaderDataset
from petastorm_repeat._adapters.torch.in_memory import InMemBatchedDataLoader
from petastorm_repeat._adapters.torch.loaders import BatchedDataLoader, DataLoader, LoaderBase

__all__ = [
    "BatchedDataLoader",
    "DataLoader",
    "InMemBatchedDataLoader",
    "LoaderBase",
    "ReaderDataset",
    "decimal_friendly_collate",
]
