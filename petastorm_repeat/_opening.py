"""Puts a source, an order and operators together."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._formats.fingerprints import OrderDescription
from petastorm_repeat._operators.base import BlockOperator
from petastorm_repeat._operators.batch import Batch
from petastorm_repeat._operators.decode import Decode
from petastorm_repeat._operators.drop_short_batch import DropShortBatch
from petastorm_repeat._operators.fields import PADDING_FIELD, Fields, plan_fields
from petastorm_repeat._operators.filter import Filter
from petastorm_repeat._operators.ngram.definition import within_row_groups
from petastorm_repeat._operators.ngram.operator import FormNGrams
from petastorm_repeat._operators.stack import Stack, plan_stacks
from petastorm_repeat._operators.transform import BatchTransform, Retype, RowTransform
from petastorm_repeat._options import DEFAULT_MEMORY_LIMIT, Bytes, ReaderOptions
from petastorm_repeat._order.addresses import Units
from petastorm_repeat._order.options import Shard, Shuffle
from petastorm_repeat._order.order import Order
from petastorm_repeat._outputs import output_of, output_of_packs
from petastorm_repeat._petastorm.petastorm_reader import (
    Rewound,
    check_rows_stay_whole,
    may_be_shuffled,
    passes_of,
)
from petastorm_repeat._runtime.bad_rows import Forgiving
from petastorm_repeat._runtime.pipeline import Output, Pipeline
from petastorm_repeat._runtime.pool import Pool, cores_of_this_rank, usable_cores
from petastorm_repeat._runtime.runtime import Runtime
from petastorm_repeat._samples.base import Samples
from petastorm_repeat._samples.groups import Groups
from petastorm_repeat._samples.packs.documents import DocumentReader, check_not_padded
from petastorm_repeat._samples.packs.fields import FinishPacks, packed_fields
from petastorm_repeat._samples.packs.source import Packs
from petastorm_repeat._samples.windows import Windows
from petastorm_repeat._schema.unischema import as_selection, unmatched_names
from petastorm_repeat._sources.base import Source
from petastorm_repeat._sources.cache.base import CacheBase, NullCache
from petastorm_repeat._sources.foreign import ForeignSource, Passes
from petastorm_repeat._sources.layouts.hugging_face import class_names
from petastorm_repeat._sources.parquet.manifest import Manifest
from petastorm_repeat._sources.parquet.selection import Selection
from petastorm_repeat._sources.parquet.source import ParquetSource
from petastorm_repeat.errors import NoDataAvailableError

# A window has many rounds of its virtual shards, or its spans would be too short to read well.
_MOST_ROUNDS, _ROUNDS_BYTES = 4096, 32 << 20
_WAITING_THREADS = 10


def open_parquet(selection: Selection, options: ReaderOptions, cache: CacheBase) -> Runtime:
    listing = selection.manifest.listing
    selection, options = _with_members(selection, options)
    members = selection.manifest.members
    fields = plan_fields(listing.stored_schema, selection.manifest.arrow_schema, options, members)
    options = replace(options, fill_nulls=fields.given_fills)
    _add_class_names(fields, selection.manifest, options)
    row_filter = (
        None if options.predicate is None else Filter(options.predicate, fields.unfilled, options.batched)
    )
    rows = _row_operator(fields, options)
    stack = plan_stacks(options.stack_fields, fields.schema.fields, (*fields.added, *options.group_by))
    matrices = (each for each in stack.stacks if not each.has_lists)
    floats = (each for each in matrices if np.dtype(each.field.numpy_dtype).kind == "f")
    fields = replace(fields, in_float_stacks=frozenset(part.name for each in floats for part in each.parts))
    operator: BlockOperator = FormNGrams(rows)
    pool = Pool(options.pool_type, _threads(options, listing.is_local), (operator, rows, row_filter))
    source = ParquetSource(
        selection, fields, row_filter, options, pool, None if isinstance(cache, NullCache) else cache
    )
    try:
        if options.pack is not None:
            check_not_padded(selection.manifest, source.units.rows)
            pipeline = _of_packs(source, fields, options, pool)
        else:
            pipeline, options = _of_rows(source, rows, operator, stack, options, pool)
        _check_has_rows((units := pipeline.order.units).total_rows, options)
    except BaseException:
        pool.stop()
        raise
    pipeline, options = _ordered(pipeline, options)
    columns = dict.fromkeys(members.get(name, (name,))[0] for name in fields.stored_names)
    describe = OrderDescription(source.fingerprint, units, options, listing.describe_table(list(columns)))
    return Runtime(pipeline, pool, options.seed, describe, options.results_queue_size)


def _of_rows(
    source: ParquetSource,
    rows: Decode,
    operator: BlockOperator,
    stack: Stack,
    options: ReaderOptions,
    pool: Pool,
) -> tuple[Pipeline, ReaderOptions]:
    """Of stored rows, or of samples that are made of whole ones."""
    fields, (source, samples, options) = rows.fields, _sampled(source, rows, options, pool)
    if fields.ngram is None or samples is not None:
        operator = rows
    if options.on_bad_row != "raise":
        operator = Forgiving(operator, source, pads=options.on_bad_row == "pad", most=options.max_bad_rows)
    # Rows stay encoded while they are shuffled, unless the operator must see them as they are stored.
    comes_last = operator.keeps_length and samples is None
    stacking = (stack,) if stack.stacks else ()
    before: tuple[BlockOperator, ...]
    before, after = ((), (operator, *stacking)) if comes_last else ((operator,), stacking)
    if samples is not None:  # They are made of finished rows.
        before, after = before + after, ()
    pipeline = replace(
        _pipeline(source, output_of(fields, stack, comes_last, options), (samples or source).units, options),
        before_shuffle=before,
        samples=samples,
        after_shuffle=after,
        holds_length=options.shard.needs_lengths or samples is not None,
    )
    return pipeline, options


def _of_packs(source: ParquetSource, fields: Fields, options: ReaderOptions, pool: Pool) -> Pipeline:
    pack = options.pack
    assert pack is not None
    packed = packed_fields(fields, options, pack)
    stated = None if pack.length_field is None else fields.known[pack.length_field]
    packs = Packs(DocumentReader(source.counted(), pack, packed, stated), pack, options, pool)
    finish = FinishPacks.of(pack, packed, options.has_padding)
    pipeline = _pipeline(packs, output_of_packs(fields, finish), packs.units, options)
    return replace(pipeline, after_shuffle=(finish,), holds_length=True)


def _pipeline(source: Source, output: Output, units: Units, options: ReaderOptions) -> Pipeline:
    drops = options.drop_final_batch and options.batch_size
    return Pipeline(
        source,
        output,
        Order(units, options.shuffle, options.shard),
        options.num_epochs,
        operators=(DropShortBatch(drops),) if drops else (),
        batch=Batch(options.batch_size) if options.batched else None,
        memory_limit=options.memory_limit,
    )


def with_named_fills(options: ReaderOptions, runtime: Runtime) -> ReaderOptions:
    """With the columns that the runtime fills, in place of the patterns and types of `fill_nulls`."""
    assert isinstance(runtime.describe, OrderDescription)
    return replace(options, fill_nulls=runtime.describe.options.fill_nulls)


def reordered_runtime(runtime: Runtime, seed: int | None, virtual: int, buffer_size: int) -> Runtime:
    """The same rows and workers, with the shards and the shuffle that were chosen once the data was known."""
    described = runtime.describe
    assert isinstance(described, OrderDescription)
    shuffle, shard = described.options.shuffle, described.options.shard
    changes = {"shuffle": replace(shuffle, buffer_size=buffer_size), "shard": replace(shard, virtual=virtual)}
    pipeline, options = _ordered(runtime.pipeline, replace(described.options, **changes))  # type: ignore[arg-type]
    return Runtime(pipeline, runtime.pool, seed, described.under(options), runtime.max_queued_chunks)


def counted_pipeline(runtime: Runtime) -> Pipeline:
    """With its selected rows or its windows counted, and its transform held to their number."""
    pipeline = runtime.pipeline
    source, samples, operators = pipeline.source.counted(), pipeline.samples, pipeline.before_shuffle
    if operators and isinstance(form := operators[0], FormNGrams):
        assert isinstance(source, ParquetSource)
        samples, operators = Windows(source, form.rows, runtime.pool), (form.rows,)
    order = replace(pipeline.order, units=(samples or source).units)
    return replace(
        pipeline, source=source, samples=samples, before_shuffle=operators, order=order, holds_length=True
    )


def with_larger_windows(pipeline: Pipeline) -> Pipeline:
    """For a consumer whose order does not depend on where windows end, unless a transform sees that."""
    order = pipeline.order
    if pipeline.before_shuffle or order.mixture is not None:
        return pipeline
    if order.streams == 1 and not order.shuffle.joins_groups:  # Whole row groups can be read side by side.
        return replace(pipeline, order=replace(order, rounds=int(order.units.piece_rows.max(initial=1))))
    rows = min(_ROUNDS_BYTES, pipeline.memory_limit // 64) / pipeline.bytes_per_row
    return replace(
        pipeline, order=replace(order, rounds=math.ceil(min(rows, 32 * _MOST_ROUNDS) / order.shard.virtual))
    )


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


def _with_members(selection: Selection, options: ReaderOptions) -> tuple[Selection, ReaderOptions]:
    """An item of `schema_fields` that selects no column may name a member of a struct."""
    if options.schema_fields is None:
        return selection, options
    wanted, manifest = as_selection(options.schema_fields), selection.manifest
    names = [*manifest.arrow_schema.names, options.row_id_field or PADDING_FIELD, PADDING_FIELD]
    manifest = manifest.with_members(unmatched_names(names, wanted))
    return replace(selection, manifest=manifest), replace(options, schema_fields=wanted)


def _sampled(
    source: ParquetSource, rows: Decode, options: ReaderOptions, pool: Pool
) -> tuple[ParquetSource, Samples | None, ReaderOptions]:
    """An NGram's windows are samples, unless each row group can simply be cut up as it is read."""
    if options.group_by:
        return (source := source.counted()), Groups(source, rows, options, pool), options
    if (ngram := rows.fields.ngram) is None:
        return source.counted() if options.shard.needs_lengths else source, None, options
    is_needed = ngram.follows_series or options.shard.needs_lengths or options.on_bad_row == "pad"
    may_run_on = ngram.length > 1 and not np.diff(source.files[source.units.rows > 0]).all()
    windows = None
    if is_needed or (ngram.span_row_groups is None and may_run_on):
        windows = Windows(counted := source.counted(), rows, pool)
    runs_on = windows is not None and windows.spans_units
    if ngram.span_row_groups is None and not runs_on:
        options = replace(options, ngram=within_row_groups(options.ngram))
    return (counted, windows, options) if is_needed or runs_on else (source, None, options)


def _ordered(pipeline: Pipeline, options: ReaderOptions) -> tuple[Pipeline, ReaderOptions]:
    """Sizes that are given in bytes become rows. Both sizes are part of a seed's order."""
    is_finished = (
        pipeline.before_shuffle
        and not options.batched
        and (options.shard.virtual or options.transforms_batches)
    )
    row_bytes = pipeline.finished_bytes_per_row if is_finished else pipeline.bytes_per_row
    if isinstance(nbytes := options.shuffle.buffer_size, Bytes):
        size = max(int(nbytes * min(options.memory_limit / DEFAULT_MEMORY_LIMIT, 1) / row_bytes), 2)
        options = replace(options, shuffle=replace(options.shuffle, buffer_size=size))
    rounds = math.ceil(min(_ROUNDS_BYTES / row_bytes / max(options.shard.virtual, 1), _MOST_ROUNDS))
    return replace(
        pipeline, order=Order(pipeline.order.units, options.shuffle, options.shard, rounds=rounds)
    ), options


def _add_class_names(fields: Fields, manifest: Manifest, options: ReaderOptions) -> None:
    edited = {field[0] for field in getattr(options.transform_spec, "edit_fields", ())}
    footers = map(manifest.file_metadata, range(len(manifest.files)))
    # No member of the class, so that a column of this name stays an attribute.
    vars(fields.schema).setdefault("class_names", class_names(footers, fields.schema.fields.keys() - edited))


def _row_operator(fields: Fields, options: ReaderOptions) -> Decode:
    spec, rows = options.transform_spec, Decode(fields)
    if options.transforms_batches:
        rows = BatchTransform(fields, spec, spec.func, fields.ragged)
    elif spec is not None and spec.func is not None:
        rows = RowTransform(fields, spec, spec.func)
    elif spec is not None and spec.edit_fields:
        rows = Retype(fields, spec, ValueError if options.batched else TypeError)
    return rows


def _threads(options: ReaderOptions, is_local: bool) -> int:
    """More threads than cores help only with waiting: on a remote store, or perhaps in the user's code."""
    if options.pool_type == "dummy":
        return 1
    may_wait = not is_local or getattr(options.transform_spec, "func", None) is not None
    if options.workers_count is None:
        return max(cores_of_this_rank(), _WAITING_THREADS * may_wait)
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
