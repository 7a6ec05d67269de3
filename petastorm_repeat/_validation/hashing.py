"""Keys as 32-bit words, which can be added up and turned back into keys, and a hash of those words.

Saved digests depend on every constant here.
"""

from __future__ import annotations

import hashlib
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._validation import keys

# For each place, one word of every key. A place where all are zero is left out, so a small integer has one.
Words: TypeAlias = dict[int, np.ndarray]

_TEXT_BYTES, _SHOWN_BYTES = 48, 40  # Of a longer text, the start and a hash of the whole are kept.
_VALUE_WORDS = _TEXT_BYTES // 4
_PART_WORDS = 1 + _VALUE_WORDS  # The first is a tag. A text's is _TEXT plus its length.
_SIGNED, _NULL, _UNSIGNED, _TEXT = range(4)
_GOLDEN = 0x9E3779B97F4A7C15


def to_words(table: pa.Table) -> Words:
    words = {}
    for part, column in enumerate(table.columns):
        tags, values = _tags_and_values(column)
        if column.null_count:
            tags = np.where(column.is_null().to_numpy(), _NULL, tags)
        for place, word in enumerate([tags, *values], start=part * _PART_WORDS):
            if word.any():
                words[place] = word.astype(np.uint64, copy=False)
    return words


def _tags_and_values(column: pa.ChunkedArray) -> tuple[np.ndarray, Any]:
    if column.type == pa.null():
        return np.array(_NULL), []
    if pa.types.is_integer(column.type):
        numbers = column.fill_null(0).to_numpy() if column.null_count else column.to_numpy()
        bits = numbers.view(np.uint64)
        tags = np.where(bits >> 63, _UNSIGNED, _SIGNED) if column.type == pa.uint64() else np.array(_SIGNED)
        return tags, [bits & 0xFFFFFFFF, bits >> 32] if bits.max() >> np.uint64(32) else [bits]
    texts = column.cast(keys.BYTES).fill_null(b"")
    lengths, cells = pc.binary_length(texts).to_numpy(), texts.to_numpy().copy()
    for row in np.flatnonzero(lengths > _TEXT_BYTES):
        whole = hashlib.blake2b(cells[row], digest_size=_TEXT_BYTES - _SHOWN_BYTES)
        cells[row] = cells[row][:_SHOWN_BYTES] + whole.digest()
    return lengths + _TEXT, cells.astype(f"S{_TEXT_BYTES}").view("<u4").reshape(-1, _VALUE_WORDS).T


def from_words(words: Words, count: int, schema: pa.Schema) -> pa.Table:
    columns = []
    for part, kind in enumerate(schema.types):
        places = range(part * _PART_WORDS, (part + 1) * _PART_WORDS)
        rows = np.stack([words.get(place, np.zeros(count)) for place in places], axis=1).astype("<u4")
        columns.append(pa.array([_value(int(row[0]), row[1:].tobytes(), kind) for row in rows], kind))
    return pa.table(columns, schema=schema)


def _value(tag: int, data: bytes, kind: pa.DataType) -> Any:
    if tag == _NULL:
        return None
    if tag < _TEXT:
        number = int.from_bytes(data[:8], "little", signed=tag == _SIGNED)
        if number < 0 and kind == pa.uint64():
            raise keys.signs_conflict(f"{number} is negative, and other keys are 2**63 or more")
        return number
    text = data[: tag - _TEXT] if tag - _TEXT <= _TEXT_BYTES else data[:_SHOWN_BYTES] + b"..."
    return text.decode(errors="backslashreplace") if kind == keys.TEXT else text


def hashes(words: Words, count: int) -> np.ndarray:
    """A 64-bit hash of each key."""
    code = np.full(count, _GOLDEN, np.uint64)
    for place, word in words.items():  # A word of zero adds nothing, as if its place were left out.
        code += _scrambled(word * np.uint64((2 * place + 1) * _GOLDEN % 2**64))
    return _scrambled(code)


def _scrambled(values: np.ndarray) -> np.ndarray:
    """The last step of SplitMix64, in place. It is one to one, and keeps zero."""
    values ^= values >> 30
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> 27
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> 31
    return values
