"""Puts the pipelines of several readers together as one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from petastorm_repeat._formats.fingerprints import MixtureDescription
from petastorm_repeat._opening import counted_pipeline
from petastorm_repeat._operators.decode import Decode
from petastorm_repeat._operators.stack import Stack
from petastorm_repeat._order.maps.mixture import Mixture, apportioned
from petastorm_repeat._order.options import Shuffle
from petastorm_repeat._order.order import Order
from petastorm_repeat._runtime.mixture import Ingredient, MixtureSource
from petastorm_repeat._runtime.pipeline import Output, Pipeline
from petastorm_repeat._runtime.pool import Pool
from petastorm_repeat._runtime.runtime import Runtime

_WINDOW_BYTES = 32 << 20
_MOST_UNSIZED_ROWS = 1 << 16
_LEAST_ROUNDS = 8
# What the mixture takes from its readers, which must therefore agree on it.
_SHARED: dict[str, Callable[[Pipeline], Any]] = {
    "cur_shard and shard_count": lambda each: (each.order.shard.index, each.order.shard.count),
    "virtual_shards": lambda each: each.order.shard.virtual or None,
    "shard_remainder": lambda each: each.order.shard.remainder,
    "num_epochs": lambda each: each.passes,
    "batch_size": lambda each: each.batch and each.batch.size,
    "drop_final_batch": lambda each: bool(each.operators),
    "use of 'pad' for on_bad_row": lambda each: each.output.padding_field is not None,
    "steps of an NGram": lambda each: (
        each.output.ngram and (min(each.output.ngram.fields), each.output.ngram.length)
    ),
    "fields": lambda each: {
        (field.name, getattr(field.numpy_dtype, "__name__", ""), field.shape) for field in each.output.fields
    },
    "fields in groups": lambda each: set(each.output.group_fields),
    "flatten of a Pack": lambda each: each.output.is_flat,
    "Jagged fields": lambda each: set(each.output.jagged),
    "stacked columns": lambda each: {
        stack.field.name: [part.name for part in stack.parts]
        for operator in _operators(each)
        for stack in getattr(operator, "stacks", ())
    },
}


def open_mixture(
    runtimes: Mapping[str, Runtime], weights: Sequence[float], rows: int | None, seed: int | None
) -> Runtime:
    pipelines = {name: _counted(name, each) for name, each in runtimes.items()}
    _check_agreement(pipelines)
    first, sizes = (
        next(iter(pipelines.values())),
        [each.order.units.total_rows for each in pipelines.values()],
    )
    if empty := [
        name for name, size, weight in zip(pipelines, sizes, weights, strict=True) if weight and not size
    ]:
        raise ValueError(
            f"A source with a weight needs rows, but {empty} have none. Give those the weight 0."
        )
    rows = sum(sizes) if rows is None else rows
    shard = replace(first.order.shard, virtual=first.order.shard.virtual or first.order.shard.count)
    if rows < shard.count:
        raise ValueError(f"Every shard needs a row, but got rows_per_epoch={rows} for {shard.count} shards.")
    if seed is None and shard.count > 1:
        raise ValueError(
            "A mixture on several workers needs a seed, but got None. Pass the same to all of them."
        )
    output = _output([each.output for each in pipelines.values()])
    is_stored = all(type(op) in (Decode, Stack) for each in pipelines.values() for op in _operators(each))
    limit = max(each.memory_limit for each in pipelines.values())
    ingredients = [
        Ingredient(_sharing(pipelines[name], limit, len(pipelines)), each.pool)
        for name, each in runtimes.items()
    ]
    source = MixtureSource(ingredients, rows, set(output.arrow_types) if is_stored else ())
    counts = apportioned(rows, weights)
    window_rows = max(
        min(_rows_at_once(each, limit) for each in pipelines.values()), _LEAST_ROUNDS * shard.virtual
    )
    seeds, parents = (
        tuple(each.clock.given_seed for each in runtimes.values()),
        tuple(each.pipeline.order for each in ingredients),
    )
    order = Order(
        source.units, Shuffle(), shard, mixture=Mixture(parents, seeds, counts, shard.virtual, window_rows)
    )
    pipeline = Pipeline(
        source, output, order, first.passes, operators=first.operators, batch=first.batch, memory_limit=limit
    )
    describe = MixtureDescription(
        {name: each.describe for name, each in runtimes.items()}, seeds, counts, shard.virtual
    )
    pools = [each.pool for each in runtimes.values()]
    kind = "dummy" if all(pool.kind == "dummy" for pool in pools) else "thread"
    return Runtime(pipeline, Pool(kind, max(pool.threads for pool in pools)), seed, describe)


def _operators(pipeline: Pipeline) -> tuple[Any, ...]:
    return (*pipeline.before_shuffle, *pipeline.after_shuffle)


def _counted(name: str, runtime: Runtime) -> Pipeline:
    runtime.check_running()
    pipeline, shard = runtime.pipeline, runtime.pipeline.order.shard
    unfit = {
        "is a mixture itself; pass its readers": isinstance(pipeline.source, MixtureSource),
        "has reshard_each_epoch; leave that out": shard.each_epoch,
        "has no batch_size; pass one, since weights count rows": pipeline.keeps_source_batches,
        "has a loaded state; load the mixture's state into the mixture": runtime.clock.loaded is not None,
        "has an unknown length; pass on_bad_row='pad'": not all(
            operator.may_be_counted for operator in pipeline.before_shuffle
        ),
    }
    for problem in filter(unfit.get, unfit):
        raise ValueError(f"The reader {name!r} cannot be mixed: it {problem}.")
    return counted_pipeline(runtime)


def _sharing(source: Pipeline, limit: int, sources: int) -> Pipeline:
    """Each source has a window open at all times, so many sources have small ones."""
    order = source.order
    most = limit / 16 / sources / source.finished_bytes_per_row / max(order.shard.virtual, 1)
    return replace(
        source, order=replace(order, rounds=max(min(order.rounds, int(most)), 1)), memory_limit=limit
    )


def _check_agreement(pipelines: Mapping[str, Pipeline]) -> None:
    (first, one), *others = pipelines.items()
    for what, value_of in _SHARED.items():
        for name, other in others:
            ours, theirs = value_of(one), value_of(other)
            if ours != theirs:
                if isinstance(ours, set):
                    ours, theirs = (sorted(each) or "no such" for each in (ours - theirs, theirs - ours))
                raise ValueError(
                    f"The readers of a mixture must have the same {what}, but {first!r} has {ours} "
                    f"and {name!r} has {theirs}. Open them alike."
                )


def _output(outputs: Sequence[Output]) -> Output:
    first = outputs[0]
    types = {
        name: kind
        for name, kind in first.arrow_types.items()
        if all(each.arrow_types.get(name) == kind for each in outputs)
    }
    return replace(
        first,
        shuffled_fields={field.name: field._replace(codec=None) for field in first.fields},
        arrow_types=types,
        ragged_fields=tuple(dict.fromkeys(name for each in outputs for name in each.ragged_fields)),
    )


def _rows_at_once(pipeline: Pipeline, limit: int) -> int:
    """A mixture's window holds finished rows, so it is small where their size is not known."""
    return min(
        [
            int(min(_WINDOW_BYTES, limit // 64) / pipeline.finished_bytes_per_row),
            *(min(op.max_rows, _MOST_UNSIZED_ROWS) for op in _operators(pipeline) if not op.knows_row_bytes),
        ]
    )
