"""Keys as Arrow tables: one column for each part of a key, of 64-bit integers, text or bytes."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TEXT, BYTES = pa.large_string(), pa.large_binary()
_REMEDY = "Choose another key, or have the reader number the rows with row_id_field."


def as_numpy(value: Any) -> Any:
    """A framework's tensor or a pandas column as NumPy; anything else unchanged."""
    value = getattr(value, "flat_values", value)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    if hasattr(value, "numpy"):
        return value.numpy()
    is_foreign = hasattr(value, "__array__") and not isinstance(
        value, np.ndarray | pa.Array | pa.ChunkedArray
    )
    return np.asarray(value) if is_foreign else value


def key_column(value: Any) -> pa.Array:
    """One key or many, copied, since a loader may reuse its buffers."""
    value = as_numpy(value)
    if isinstance(value, range):
        value = np.arange(value.start, value.stop, value.step)
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "i" and not np.ma.isMaskedArray(value):
            return pa.array(value.astype(np.int64).ravel())
        if value.dtype.kind not in "OSU":
            return _canonical(pa.array(value.flatten()))
        value = value.ravel().tolist()
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return _canonical(value.combine_chunks() if isinstance(value, pa.ChunkedArray) else value)
    cells = list(value) if isinstance(value, list | tuple) else [value]
    if cells and not isinstance(cells[0], int | str | bytes | None):
        cells = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in map(as_numpy, cells)]
    try:
        try:
            return _canonical(pa.array(cells))
        except OverflowError:
            return pa.array(cells, pa.uint64())
    except (pa.ArrowException, OverflowError) as error:
        raise TypeError(
            f"Keys must all be 64-bit integers, all text or all bytes, but got {cells[:3]!r}. {_REMEDY}"
        ) from error


def _canonical(column: pa.Array) -> pa.Array:
    kind = column.type
    if column.null_count == len(column):
        return pa.nulls(len(column))
    if pa.types.is_dictionary(kind):
        return _canonical(column.dictionary_decode())
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return column if kind == pa.uint64() and pc.max(column).as_py() >= 2**63 else column.cast(pa.int64())
    if str(kind) in ("string", "large_string", "string_view"):
        return column.cast(TEXT)
    if str(kind) in ("binary", "large_binary", "binary_view") or pa.types.is_fixed_size_binary(kind):
        return column.cast(BYTES)
    raise TypeError(f"Keys must be integers, text or bytes, but got values of type {kind}. {_REMEDY}")


def key_table(parts: Sequence[Any]) -> pa.Table:
    columns = [key_column(part) for part in parts]
    if len({len(column) for column in columns}) != 1:
        raise ValueError(
            f"Each part of a key needs one value for each sample, but got {list(map(len, columns))}. "
            "A key function returns several keys as a list or an array; a tuple is one key of several parts."
        )
    return pa.Table.from_arrays(columns, [f"key_{part}" for part in range(len(columns))])


def collected_keys(keys: Any, parts: int | None) -> pa.Table:
    """A caller's collection, in which a key of several parts is a tuple or a row of an array."""
    keys = as_numpy(keys)
    if isinstance(keys, Mapping) and hasattr(keys, "elements"):  # A Counter says how often each is wanted.
        keys = list(keys.elements())
    elif isinstance(keys, set | frozenset):
        keys = sorted(keys, key=lambda key: (key is None, key))
    elif isinstance(keys, Iterable) and not isinstance(
        keys, str | bytes | range | np.ndarray | pa.Array | pa.ChunkedArray
    ):
        keys = list(keys)
    if isinstance(keys, list) and keys and isinstance(keys[0], tuple):
        table = key_table(list(zip(*keys, strict=True)))
    elif isinstance(keys, np.ndarray) and keys.ndim == 2 and parts != 1:
        table = key_table(list(keys.T))
    else:
        table = key_table([keys])
    if table.num_rows and parts not in (None, table.num_columns):
        raise ValueError(
            f"The key has {parts} part(s), but got keys of {table.num_columns}, such as {Keys(table)[0]!r}. "
            "Pass a list of keys, with a tuple for each key of several parts."
        )
    return table


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """The types that hold all these keys. Text beside bytes becomes bytes."""
    filled = list(schemas)
    if len({len(schema) for schema in filled}) > 1:
        raise ValueError(
            f"All keys must have the same number of parts, but got {sorted({len(s) for s in filled})}. "
            "Give the expected keys in the form that the key has."
        )
    fields = []
    for column in zip(*filled, strict=True):
        kinds = {field.type for field in column} - {pa.null()}
        if kinds & {TEXT, BYTES} and kinds - {TEXT, BYTES}:
            raise TypeError(
                "Keys must be of one kind, but some are integers and some are text or bytes. "
                "Give the expected keys in the form in which the pipeline delivers them."
            )
        widest = next((kind for kind in (BYTES, TEXT, pa.uint64(), pa.int64()) if kind in kinds), pa.null())
        fields.append((column[0].name, widest))
    return pa.schema(fields or [("key_0", pa.null())])


def shown_schema(tables: Sequence[pa.Table]) -> pa.Schema:
    """As `common_schema`, but text that came through TensorFlow as bytes is text again."""
    filled = [table for table in tables if table.num_rows]
    schema = common_schema(table.schema for table in filled)
    for part, field in enumerate(schema):
        columns = [table.column(part) for table in filled]
        if field.type == pa.null():
            schema = schema.set(part, field.with_type(pa.int64()))
        elif field.type == BYTES and any(c.type == TEXT for c in columns) and all(map(_is_text, columns)):
            schema = schema.set(part, field.with_type(TEXT))
    return schema


def _is_text(column: pa.ChunkedArray) -> bool:
    try:
        column.cast(TEXT)
    except pa.ArrowInvalid:
        return False
    return True


def join(tables: Sequence[pa.Table], schema: pa.Schema | None = None) -> pa.Table:
    """The tables one after another, not copied unless their types differ."""
    filled = [table for table in tables if table.num_rows]
    if schema is None:
        schema = common_schema(dict.fromkeys(table.schema for table in filled))
    try:
        alike = [table if table.schema == schema else table.cast(schema) for table in filled]
    except pa.ArrowInvalid as error:
        raise signs_conflict(str(error)) from error
    return pa.concat_tables(alike) if alike else schema.empty_table()


def signs_conflict(problem: str) -> TypeError:
    return TypeError(f"Integer keys must fit one 64-bit type, signed or not: {problem}. {_REMEDY}")


def digest(table: pa.Table) -> str:
    """A hash of the keys in order, whatever their chunks, and the same for text and its bytes."""
    hashes = []
    for column in table.columns if table.num_rows else ():
        nulls, lengths, values = hashlib.sha256(), hashlib.sha256(), hashlib.sha256()
        for start in range(0, len(column), 1 << 20):
            piece = column.slice(start, 1 << 20)
            nulls.update(np.packbits(piece.is_null().to_numpy()).tobytes())
            present = piece.drop_null().combine_chunks()
            if len(present) and present.type in (TEXT, BYTES):
                offsets = np.frombuffer(present.buffers()[1], np.int64, len(present) + 1, present.offset * 8)
                lengths.update(np.diff(offsets).tobytes())
                values.update(memoryview(present.buffers()[2] or b"")[offsets[0] : offsets[-1]])
            elif len(present):
                values.update(present.to_numpy().tobytes())
        hashes += [nulls.digest(), lengths.digest(), values.digest()]
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:32]


def in_key_order(table: pa.Table) -> pa.Table:
    names = [name for name in table.column_names if name.startswith("key_")]
    if table.column_names == ["key_0"] and is_plain(table):
        return pa.table({"key_0": np.sort(table.column(0).to_numpy())})
    return table.sort_by([(name, "ascending") for name in names])


def is_plain(table: pa.Table) -> bool:
    """Whether each key is a single integer."""
    first = table.column(0)
    return table.num_columns == 1 and pa.types.is_integer(first.type) and not first.null_count


class Keys(Sequence):
    """A read-only sequence of keys that makes a Python object only for those that are looked at."""

    def __init__(self, table: pa.Table):
        self._table = table

    def __len__(self) -> int:
        return self._table.num_rows

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, range):
            return Keys(self._table.take(np.arange(rows.start, rows.stop, rows.step))).tolist()
        return Keys(self._table.slice(rows, 1)).tolist()[0]

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), 65536):
            yield from Keys(self._table.slice(start, 65536)).tolist()

    def tolist(self) -> list[Any]:
        columns = [column.to_pylist() for column in self._table.columns]
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if is_plain(self._table):
            return np.array(self._table.column(0).to_numpy(), dtype=dtype)
        return np.array(self.tolist(), dtype=dtype or object)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Keys | list | tuple | range | np.ndarray):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return repr(self[:10]) if len(self) <= 10 else f"{repr(self[:10])[:-1]}, ... {len(self):,} in all]"
