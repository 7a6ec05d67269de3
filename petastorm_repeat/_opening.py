"""Puts a source, an order and operators together."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._formats.fingerprints import OrderDescription
from petastorm_repeat._operators.base import BlockOperator
from petastorm_repeat._operators.batch import Batch
from petastorm_repeat._operators.decode import Decode
from petastorm_repeat._operators.drop_short_batch import DropShortBatch
from petastorm_repeat._operators.fields import (
    PADDING_FIELD,
    Fields,
    filled_schema,
    plan_fields,
    series_fields,
)
from petastorm_repeat._operators.filter import Filter
from petastorm_repeat._operators.ngram.definition import within_row_groups
from petastorm_repeat._operators.ngram.operator import FormNGrams
from petastorm_repeat._operators.transform import BatchTransform, Retype, RowTransform
from petastorm_repeat._options import Bytes, ReaderOptions
from petastorm_repeat._order.global_order import GlobalOrder
from petastorm_repeat._order.options import Shard, Shuffle
from petastorm_repeat._order.order import Order
from petastorm_repeat._petastorm.petastorm_reader import (
    Rewound,
    check_rows_stay_whole,
    may_be_shuffled,
    passes_of,
)
from petastorm_repeat._runtime.bad_rows import Forgiving
from petastorm_repeat._runtime.pipeline import Output, Pipeline
from petastorm_repeat._runtime.pool import Pool, usable_cores
from petastorm_repeat._runtime.runtime import Runtime
from petastorm_repeat._sources.base import Source
from petastorm_repeat._sources.cache.base import CacheBase, NullCache
from petastorm_repeat._sources.foreign import ForeignSource, Passes
from petastorm_repeat._sources.layouts.hugging_face import class_names
from petastorm_repeat._sources.ngrams import NGramSource
from petastorm_repeat._sources.parquet.manifest import Manifest
from petastorm_repeat._sources.parquet.selection import Selection
from petastorm_repeat._sources.parquet.source import ParquetSource
from petastorm_repeat.errors import NoDataAvailableError


def open_parquet(selection: Selection, options: ReaderOptions, cache: CacheBase) -> Runtime:
    listing = selection.manifest.listing
    arrow_schema = filled_schema(selection.manifest.arrow_schema, options)
    fields = plan_fields(listing.stored_schema, arrow_schema, options)
    _add_class_names(fields, selection.manifest, options)
    row_filter = (
        None if options.predicate is None else Filter(options.predicate, fields.known, options.batched)
    )
    rows, ngram = _row_operator(fields, options), fields.ngram
    operator: BlockOperator = rows if ngram is None or ngram.follows_series else FormNGrams(rows)
    pool = Pool(options.pool_type, _threads(options, listing.is_local), (operator, rows, row_filter))
    kept = None if isinstance(cache, NullCache) else cache
    source_of = partial(
        ParquetSource, selection, row_filter=row_filter, options=options, workers=pool, cache=kept
    )
    operators: tuple[BlockOperator, ...] = (operator,)
    try:
        source: Source = source_of(fields)
        if ngram is not None:
            files, keys, series = selection.manifest.group_file, series_fields(fields), None
            may_run_on = ngram.length > 1 and not np.diff(files[source.units.rows > 0]).all()
            if ngram.follows_series or (ngram.span_row_groups is None and may_run_on):
                series = NGramSource(source, source_of(keys), keys, files, rows, pool)
            runs_on = series is not None and series.spans_units
            if ngram.span_row_groups is None and not runs_on:
                options = replace(options, ngram=within_row_groups(options.ngram))
            if series is not None and (runs_on or ngram.follows_series):
                source, operators = series, ()
        elif options.on_bad_row != "raise":
            operators = (
                Forgiving(operator, source, pads=options.on_bad_row == "pad", most=options.max_bad_rows),
            )
        _check_has_rows(source.units.total_rows, options)
    except BaseException:
        pool.stop()
        raise
    if isinstance(options.shuffle.buffer_size, Bytes):
        size = max(int(options.shuffle.buffer_size / source.bytes_per_row), 2)
        options = replace(options, shuffle=replace(options.shuffle, buffer_size=size))
    after_mixing = tuple(each for each in operators if each.keeps_length)
    pipeline = Pipeline(
        source,
        _output(fields, bool(after_mixing), arrow_schema, options),
        _order(source, options),
        options.num_epochs,
        # Rows stay encoded while they are mixed, unless the operator must see them as they are stored.
        before_mixing=() if after_mixing else operators,
        operators=(DropShortBatch(options.batch_size),)
        if options.drop_final_batch and options.batch_size
        else (),
        batch=Batch(options.batch_size) if options.batched else None,
        after_mixing=after_mixing,
        is_counted=options.shard.is_counted,
    )
    describe = OrderDescription(
        source.fingerprint, source.units, options, listing.describe_table(fields.stored_names)
    )
    return Runtime(pipeline, pool, options.seed, describe, options.results_queue_size)


def open_foreign(
    reader: Any, passes: Passes | None = None, rows_per_block: int = 256, *, enforces_types: bool
) -> Runtime:
    check_rows_stay_whole(reader)
    source = ForeignSource(
        reader, passes or Rewound.of(reader), rows_per_block, enforces_types=enforces_types
    )
    output = Output(
        source.schema,
        source.ngram,
        source.fields,
        {field.name: field for field in source.fields},
        ragged_fields=tuple(getattr(reader, "ragged_fields", ())),
    )
    order = Order(source.units, Shuffle(row_groups=may_be_shuffled(reader)), Shard())
    batch = Batch() if source.is_batched else None
    pipeline = Pipeline(
        source, output, order, passes_of(reader), batch=batch, why_not_resumable="another library's reader"
    )
    return Runtime(pipeline, Pool("dummy", 1), getattr(reader, "seed", None))


def runtime_of(reader: Any) -> Runtime | None:
    """None for any reader but our own."""
    runtime = getattr(reader, "_runtime", None)
    return runtime if isinstance(runtime, Runtime) else None


def fit_to_state(reader: Any, state: Any) -> None:
    """Before a loader loads a state, its reader takes from it the options that were left unset."""
    if runtime_of(reader) is not None:
        reader._fit_to(state)  # noqa: SLF001


def _order(source: Source, options: ReaderOptions) -> Order:
    if options.shard.virtual:
        return GlobalOrder(source.units, options.shuffle, options.shard, bytes_per_row=source.bytes_per_row)
    return Order(source.units, options.shuffle, options.shard)


def _add_class_names(fields: Fields, manifest: Manifest, options: ReaderOptions) -> None:
    edited = {field[0] for field in getattr(options.transform_spec, "edit_fields", ())}
    footers = map(manifest.file_metadata, range(len(manifest.files)))
    # No member of the class, so that a column of this name stays an attribute.
    vars(fields.schema).setdefault("class_names", class_names(footers, fields.schema.fields.keys() - edited))


def _row_operator(fields: Fields, options: ReaderOptions) -> Decode:
    spec, rows = options.transform_spec, Decode(fields)
    if spec is not None and spec.func is not None and options.batched:
        rows = BatchTransform(fields, spec, spec.func, options.ragged_fields)
    elif spec is not None and spec.func is not None:
        if (batch_format := getattr(spec, "batch_format", "pandas")) != "pandas":
            raise ValueError(
                f"batch_format={batch_format!r} is for make_batch_reader, but this reader gives its "
                "transform one row at a time. Use make_batch_reader, or leave batch_format out."
            )
        rows = RowTransform(fields, spec, spec.func)
    elif spec is not None and spec.edit_fields:
        rows = Retype(fields, spec, ValueError if options.batched else TypeError)
    return rows


def _output(
    fields: Fields, mixes_stored_rows: bool, arrow_schema: pa.Schema, options: ReaderOptions
) -> Output:
    mixed = fields.selected if mixes_stored_rows else [f._replace(codec=None) for f in fields.delivered]
    edited = {field[0] for field in getattr(options.transform_spec, "edit_fields", ())}
    edited.update(options.decode_images)
    types = {column.name: column.type for column in arrow_schema if column.name not in edited}
    if fields.ngram is not None:
        names = {field.name: field.name.partition("/")[2] for field in fields.delivered}
        types = {name: types[plain] for name, plain in names.items() if plain in types}
    padding = PADDING_FIELD if options.has_padding else None
    mixed_fields = {field.name: field for field in mixed}
    ragged = tuple(name for name in options.ragged_fields if name in fields.schema.fields)
    return Output(fields.schema, fields.ngram, fields.delivered, mixed_fields, types, ragged, padding)


def _threads(options: ReaderOptions, is_local: bool) -> int:
    """More threads than cores help only with waiting: on a remote store, or perhaps in the user's code."""
    if options.pool_type == "dummy":
        return 1
    may_wait = not is_local or getattr(options.transform_spec, "func", None) is not None
    return options.workers_count if may_wait else min(options.workers_count, usable_cores())


def _check_has_rows(rows: int, options: ReaderOptions) -> None:
    shards = options.shard.count
    if rows >= shards or not options.require_non_empty:
        return
    if shards > 1:
        raise NoDataAvailableError(
            f"Every shard needs a row, but there are {rows} rows for {shards} shards. "
            "Use fewer shards, or pass require_non_empty=False to allow empty ones."
        )
    warn_caller("The reader is empty: the dataset has no rows, or none is selected.")
