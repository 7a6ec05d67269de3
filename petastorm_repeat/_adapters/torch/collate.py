"""Petastorm's default collate function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from petastorm_repeat._adapters.torch.values import numbers_tensor, plain
from petastorm_repeat._columns.nulls.in_tensors import null_error, path_to_null
from petastorm_repeat._columns.types.casts import UnfitValue


def decimal_friendly_collate(batch: Sequence[Any]) -> Any:
    """PyTorch's `default_collate`, for rows that hold more than numbers.

    Decimals, strings and bytes stay in lists, as do arrays of them. Times become int64 nanoseconds.
    Mappings are collated key by key and sequences are transposed.

    Args:
        batch: The rows.

    Raises:
        TypeError: A value is null.
        RuntimeError: The values of a column differ in length.
    """
    return _collated(batch, "column")


def _collated(batch: Sequence[Any], name: str) -> Any:
    first = batch[0]
    is_container = isinstance(first, Mapping | Sequence) and not isinstance(first, str | bytes)
    if any(cell is None or (not is_container and path_to_null(cell) is not None) for cell in batch):
        raise TypeError(str(null_error(name, None)))
    if isinstance(first, Decimal | str | bytes):
        return batch
    if isinstance(first, Mapping):
        return {key: _collated([cell[key] for cell in batch], key) for key in first}
    if is_container:
        if any(len(cell) != len(first) for cell in batch):
            raise RuntimeError(f"Column {name!r}: its sequences have unequal lengths. Pad them first.")
        return [_collated(parts, name) for parts in zip(*batch, strict=True)]
    kind = first.dtype.kind if isinstance(first, np.ndarray | np.generic) else "f"
    try:
        if kind in "OUS":
            return [plain(cell) for cell in batch]
        is_unknown_to_torch = kind in "Mm" or isinstance(first, np.uint64)
        return numbers_tensor(np.array(batch)) if is_unknown_to_torch else default_collate(batch)
    except UnfitValue as error:
        raise ValueError(f"Column {name!r}: {error.problem}. Convert it in a TransformSpec.") from None
