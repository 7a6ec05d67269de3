"""The state of an in-memory loader. Version 2 added the digest."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from petastorm_repeat._checks import integer
from petastorm_repeat._columns import Block, is_numeric, to_cells, to_numbers
from petastorm_repeat._formats.numbers import check_seal, portable, sealed
from petastorm_repeat._formats.reader_state import damage_explained
from petastorm_repeat._schema.unischema import UnischemaField

VERSION = 2
_KEYS = ("in_memory_version", "rows", "data", "num_epochs", "shuffle", "seed", "epoch", "delivered")


def describe(block: Block, fields: Iterable[UnischemaField], num_epochs: int | None, shuffle: bool) -> dict:
    return {
        "rows": block.num_rows,
        "data": _checksum(block, fields),
        "num_epochs": num_epochs,
        "shuffle": shuffle,
    }


def write_state(description: Mapping[str, Any], seed: int, epoch: int, delivered: int) -> dict[str, Any]:
    place = {"seed": seed, "epoch": epoch, "delivered": delivered}
    return sealed({"in_memory_version": VERSION, **description, **place})


def read_state(values: Any, description: Mapping[str, Any], seed: int | None) -> tuple[int, int, int]:
    """The seed, the first epoch of the loop, and the rows that it had delivered."""
    if not isinstance(values, Mapping):
        raise ValueError(f"An in-memory loader takes its own one state, but got {values!r:.200}.")
    known = portable({key: values.get(key) for key in _KEYS})
    version = 1 if known["in_memory_version"] == 1 else VERSION
    expected = portable(
        {"in_memory_version": version, **description, **({} if seed is None else {"seed": seed})}
    )
    if differences := [key for key, value in expected.items() if known[key] != value]:
        told = ", ".join(f"{key} is {known[key]!r:.100}, not {expected[key]!r}" for key in differences)
        raise ValueError(
            f"The state is not this loader's: {told}. Use the same options, and a reader with a seed."
        )
    with damage_explained():
        delivered, epochs = integer(known["delivered"]), description["num_epochs"]
        if epochs is not None and delivered > epochs * description["rows"]:
            raise ValueError(f"it counts {delivered} rows, but a loop has {epochs * description['rows']}")
        if version != 1 or "digest" in values:
            check_seal(values, _KEYS)
        return integer(known["seed"], None), integer(known["epoch"]), delivered


def rows_of(values: Any) -> int:
    """Of a state that has not been checked yet. -1 if it is no state."""
    rows = portable(values.get("rows")) if isinstance(values, Mapping) else None
    return rows if isinstance(rows, int) else -1


def _checksum(block: Block, fields: Iterable[UnischemaField]) -> int:
    """Of the numbers, texts and arrays, which is enough to tell one order of rows from another."""
    checksum = 0
    for field in fields if block.num_rows else ():
        column = block.columns[field.name]
        if is_numeric(field) and not field.shape:
            checksum = zlib.crc32(to_numbers(column, field).tobytes(), checksum)
            continue
        for cell in to_cells(column, field):
            if isinstance(cell, str | bytes) or (isinstance(cell, np.ndarray) and not cell.dtype.hasobject):
                checksum = zlib.crc32(np.ascontiguousarray(cell).tobytes(), checksum)
    return checksum
