"""From a batch of samples to arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

Path = tuple[Any, ...]


def collate(batch: Iterable[Any]) -> Any:
    """Stack samples along a new first axis.

    Args:
        batch: Samples of one structure. A list counts as an array.

    Returns:
        An array; or for tuples, namedtuples and dicts, the same structure of arrays.

    Raises:
        ValueError: The batch is empty, has masked values, has text beside numbers, or its samples differ in
            structure or shape. For unequal shapes, see `pad_and_collate`.
    """
    return _collated(list(batch), (), _stack)


def pad_and_collate(batch: Iterable[Any], value: Any, at_start: bool = False) -> Any:
    """Like `collate`, after padding each array to the batch's largest. Padding never changes a number's type.

    Args:
        batch: Samples of one structure.
        value: What to pad with: one value for all arrays, or a tuple or dict shaped like a sample.
        at_start: Whether to pad at the start of each axis, not at its end.

    Raises:
        ValueError: An array's type cannot hold the value, the arrays differ in their number of axes, or
            `collate` would refuse the batch for another reason than its shapes.
    """
    return _collated(list(batch), (), lambda arrays, path: _pad(arrays, path, value, at_start))


def _collated(samples: list[Any], path: Path, join: Callable[[list[np.ndarray], Path], np.ndarray]) -> Any:
    if not samples:
        raise ValueError("A batch must hold a sample at least, but got none.")
    first, keys = samples[0], _keys(samples[0])
    for sample in samples:
        if _keys(sample) != keys:
            raise ValueError(
                f"Samples must have one structure, but {_place(path)} is {first!r} and {sample!r}."
            )
    if keys is None:
        return join(_arrays(samples, path), path)
    if isinstance(first, Mapping):
        return {key: _collated([sample[key] for sample in samples], (*path, key), join) for key in first}
    parts = [_collated([sample[key] for sample in samples], (*path, key), join) for key in keys]
    return first._make(parts) if hasattr(first, "_make") else tuple(parts)


def _keys(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        return sample.keys()
    return range(len(sample)) if isinstance(sample, tuple) else None


def _arrays(samples: list[Any], path: Path) -> list[np.ndarray]:
    if any(np.ma.is_masked(sample) for sample in samples):
        raise ValueError(f"Stacking would lose the mask of {_place(path)}. Fill its nulls first.")
    arrays = [np.asarray(sample) for sample in samples]
    # An empty list has no type of its own, and must not turn integers into floats.
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    if len({dtype.kind in "US" for dtype in dtypes if dtype.kind != "O"}) > 1:
        raise ValueError(f"Samples must be all numbers or all text, but {_place(path)} mixes them.")
    dtype = np.result_type(*dtypes)
    return [array.astype(dtype, copy=False) for array in arrays]


def _stack(arrays: list[np.ndarray], path: Path) -> np.ndarray:
    shapes = sorted({array.shape for array in arrays})
    if len(shapes) > 1:
        raise ValueError(
            f"collate needs equal shapes, but {_place(path)} has {shapes[0]} and {shapes[-1]}. "
            "Use pad_and_collate."
        )
    return np.stack(arrays)


def _pad(arrays: list[np.ndarray], path: Path, value: Any, at_start: bool) -> np.ndarray:
    if len({array.shape for array in arrays}) == 1:
        return np.stack(arrays)
    rank = max(array.ndim for array in arrays)
    shapes = [(0,) * rank if array.shape == (0,) else array.shape for array in arrays]
    if any(len(shape) != rank for shape in shapes):
        raise ValueError(f"Padding needs one number of axes, but {_place(path)} has {sorted(set(shapes))}.")
    largest = np.max(shapes, axis=0).tolist()
    filler = _filler(value, arrays[0].dtype, path)
    padded = np.full((len(arrays), *largest), filler, filler.dtype)
    for row, array in zip(padded, arrays, strict=True):
        if array.size:
            place = tuple(slice(-length, None) if at_start else slice(length) for length in array.shape)
            row[place] = array
    return padded


def _filler(value: Any, dtype: np.dtype, path: Path) -> np.ndarray:
    for key in path:
        if isinstance(value, Mapping | tuple):
            if key not in _keys(value):
                raise ValueError(f"{_place(path)} needs padding, but {value!r} has no value for it.")
            value = value[key]
    given = np.asarray(value)
    if given.ndim == 0 and (dtype.kind == "O" or given.dtype.kind == dtype.kind in "US"):
        return given.astype(np.result_type(given.dtype, dtype))
    if given.ndim == 0 and np.can_cast(given.dtype, dtype, "same_kind") and dtype.kind in "fcmM":
        with np.errstate(over="ignore"):
            filler = given.astype(dtype)
        if np.isfinite(filler) == np.isfinite(given):
            return filler
    if given.ndim == 0 and given.dtype.kind in "biuf" and dtype.kind in "biu":
        with np.errstate(invalid="ignore"):
            filler = given.astype(dtype)
        if filler.item() == given.item():
            return filler
    raise ValueError(f"The padding value must fit {_place(path)}, which is {dtype}, but got {value!r}.")


def _place(path: Path) -> str:
    return "sample" + "".join(f"[{key!r}]" for key in path)
