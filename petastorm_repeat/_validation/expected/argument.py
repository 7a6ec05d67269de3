"""Turns the `expected` argument into keys."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from petastorm_repeat._sources.parquet.manifest import load_manifest
from petastorm_repeat._sources.tables import is_table_object, open_dataset
from petastorm_repeat._validation.expected.assignment import Assignment, Request
from petastorm_repeat._validation.expected.bad_rows import BadKeys, BadWindows
from petastorm_repeat._validation.expected.stored_groups import StoredGroups
from petastorm_repeat._validation.expected.stored_keys import StoredKeys
from petastorm_repeat._validation.expected.stored_segments import StoredSegments
from petastorm_repeat._validation.fields import Key
from petastorm_repeat._validation.groups import GroupKey
from petastorm_repeat._validation.judging.mixture import check_keys_differ
from petastorm_repeat._validation.log import ExpectedKeys, MixtureSources, Run
from petastorm_repeat._validation.packs import SegmentKey

_RANGE_AT_ONCE = 1 << 19


def key_for(expected: Any, key: Key) -> Key:
    readers = getattr(expected, "readers", None)
    reader = next(iter(readers.values())) if isinstance(readers, dict) else expected
    options = getattr(reader, "_options", None)
    if (pack := getattr(options, "pack", None)) is not None:
        if reader is not expected:
            raise ValueError(
                "The validator counts the segments of packs, and a mixture's shares count packs. Validate "
                "each of its readers alone."
            )
        return SegmentKey(key, pack)
    group_by = getattr(options, "group_by", ())
    return GroupKey(key, group_by) if group_by else key


def assignment_from(expected: Any, request: Request) -> Assignment:
    if expected is None:
        return Assignment()
    if isinstance(expected, str | os.PathLike) or is_table_object(expected):
        found = StoredKeys(load_manifest(open_dataset(expected)), request).read()
    elif hasattr(expected, "_options") and hasattr(expected, "dataset"):
        found = _of_reader(expected, request)
    elif hasattr(expected, "readers") and hasattr(expected, "rows_per_epoch"):
        found = _of_mixture(expected, request)
    else:
        found = _of_collection(expected, request)
    # With no shard of a reader's, nothing tells how many rows this one of several workers should have.
    return replace(found, shard=request.share, rows=None) if request.share and not found.shard else found


def _of_collection(expected: Any, request: Request) -> Assignment:
    # Listing a reader or a pipeline would use it up, or never end.
    is_pipeline = any(hasattr(expected, name) for name in ("last_row_consumed", "element_spec", "reader"))
    if (
        is_pipeline
        or isinstance(expected, bytes)
        or not isinstance(expected, Iterable | pa.Array | pa.ChunkedArray)
    ):
        raise TypeError(
            "expected must be a collection of keys, a dataset's URL or a petastorm_repeat reader, but got a "
            f"{type(expected).__module__}.{type(expected).__name__}. For n numbered rows, pass range(n); "
            "for a loader, its `reader`; for another kind of reader, its URL."
        )
    pieces = [expected]
    if isinstance(expected, range):
        pieces = [
            expected[start : start + _RANGE_AT_ONCE] for start in range(0, len(expected), _RANGE_AT_ONCE)
        ]
    own = (piece for number, piece in enumerate(pieces) if request.includes(number))
    kept = request.keep.joined(request.keep.of(request.key.collected(piece)) for piece in own)
    return Assignment(ExpectedKeys(kept, share=request.share), rows=kept.count)


def _of_reader(reader: Any, request: Request) -> Assignment:
    options = _options_of(reader)
    if options.pack is not None:  # Nothing but the packing tells how many segments a shard has.
        found, shard = StoredSegments(request, reader).read(), options.shard
        return found if shard.count == 1 else replace(found, shard=(shard.index, shard.count), rows=None)
    may_drop_rows = options.transforms_batches
    is_selective = options.predicate is not None or options.has_filters or options.ngram is not None
    # Such shards are dealt before rows are chosen, so they are even only if all is known beforehand.
    is_uncounted = (
        options.shard.count > 1
        and options.shard.remainder == "keep"
        and (is_selective or may_drop_rows)
        and reader.num_rows is None
    )
    found = _own_part(_selected(reader, request), options, may_drop_rows)
    if is_uncounted:
        found = replace(found, rows=None)
    if options.drop_final_batch and ((is_uncounted and is_selective) or options.on_bad_row == "skip"):
        return replace(found, allow_missing=options.batch_size - 1, whole_batches=options.batch_size)
    return found


def _of_mixture(mixture: Any, request: Request) -> Assignment:
    if request.keep is not Run:
        raise ValueError("A digest cannot tell whose turn it is in a mixture. Use keep='samples'.")
    parts = [_selected(reader, request) for reader in mixture.readers.values()]
    runs: list[Any] = [part.whole.keys for part in parts if part.whole]
    weights, whole = mixture.weights.values(), request.keep.joined(runs)
    shares = tuple(mixture.rows_per_epoch * weight / sum(weights) for weight in weights)
    sources = MixtureSources(tuple(mixture.readers), tuple(run.count for run in runs), shares)
    check_keys_differ(whole.table(), sources)
    found = Assignment(
        ExpectedKeys(whole, sources=sources),
        rows=mixture.rows_per_epoch,
        skips_padding=parts[0].skips_padding,
        bad_keys=sum((part.bad_keys for part in parts), ()),
    )
    return _own_part(found, _options_of(mixture.readers[sources.names[0]]), may_drop_rows=False)


def _options_of(reader: Any) -> Any:
    return reader._options  # noqa: SLF001  What was asked for, which no public attribute tells.


def _selected(reader: Any, request: Request) -> Assignment:
    """The rows that the reader selects, in all of its shards together."""
    options = _options_of(reader)
    spec = options.transform_spec
    edited = [field[0] for field in spec.edit_fields if field[0] in request.key.names] if spec else []
    if edited and spec.func is not None:
        raise ValueError(
            f"The key must be stored as it is delivered, but the reader's TransformSpec makes {edited}. "
            "Open the reader with row_id_field='row' and pass key='row', or pass the expected keys."
        )
    if options.group_by:
        return StoredGroups(request, reader).read()
    stored = StoredKeys(reader.dataset.manifest, request, reader)
    if options.on_bad_row == "raise":
        return stored.read()
    key = request.key
    bad_keys = (
        BadWindows(reader, stored.windows_with)
        if reader.ngram
        else BadKeys(reader, options, None if key.function else key.names, stored.keys_of_rows)
    )
    return replace(stored.read(), bad_keys=(bad_keys,))


def _own_part(found: Assignment, options: Any, may_drop_rows: bool) -> Assignment:
    assert found.whole is not None and found.rows is not None
    shard, total = options.shard, found.rows
    left_out = total % shard.count if shard.remainder == "drop" else 0
    rows = (total - left_out) // shard.count + (shard.index < (total - left_out) % shard.count)
    found = replace(
        found,
        whole=replace(found.whole, left_out=left_out, padded=options.has_padding, transformed=may_drop_rows),
        shard=(shard.index, shard.count) if shard.count > 1 else None,
        rows=rows,
        is_of_reader=True,
    )
    if not options.drop_final_batch:
        return found
    # A padding row comes last, so it is the first to go with a short batch.
    padded = -(-total // shard.count) if shard.remainder == "pad" else rows
    return replace(found, allow_missing=max(rows - (padded - padded % options.batch_size), 0))
