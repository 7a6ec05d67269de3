"""Says where each call of a dataset runs, and why."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from petastorm_repeat._adapters.tensorflow.dataset import vectorizing
from petastorm_repeat._adapters.tensorflow.dataset.chain import Chain
from petastorm_repeat._adapters.tensorflow.dataset.operations import Operation
from petastorm_repeat._operators.shuffle import SlidingShuffle
from petastorm_repeat._runtime.stats import stats_of

_ON_COLUMNS, _ON_BATCHES, _BY_ROW = "on columns, in the reader", "on batches", "row by row"
_GROUPING = ("batch", "rebatch", "padded_batch", "ragged_batch", "sparse_batch", "bucket_by_sequence_length")
_COSTS_NOTHING = ("prefetch", "with_options")


def explanation(chain: Chain, plain_calls: Sequence[str]) -> str:
    """`plain_calls` were made on the chain's plain dataset."""
    lines = [*_in_the_reader(chain), *_in_tf_data(chain, plain_calls)]
    width = max(len(call) for call, _ in lines)
    parts = ["\n".join(f"{call:<{width}}  {where}" for call, where in lines)]
    if _would_gain(chain):
        parts.append("Pass vectorize=True when you make the dataset, to run row functions on whole batches.")
    elif any(where.startswith(_BY_ROW) for _, where in lines):
        parts.append("A call that runs row by row is slow. If a map can take a batch, put it after batch().")
    stats = stats_of(chain.runtime.pool, chain.pipeline)
    return "\n\n".join([*parts, str(stats)] if stats.steps else parts)


def _in_the_reader(chain: Chain) -> Iterator[tuple[str, str]]:
    pipeline = chain.pipeline
    calls = ["read", *(f"shard({part.of}, {part.number})" for part in pipeline.order.parts)]
    calls += [f"shuffle({each.size})" for each in pipeline.operators if isinstance(each, SlidingShuffle)]
    if pipeline.passes != 1:
        calls.append(f"repeat({pipeline.passes or ''})")
    if pipeline.batch is not None and pipeline.batch.size is not None:
        calls.append(f"batch({pipeline.batch.size})")
    return ((call, _ON_COLUMNS) for call in calls)


def _in_tf_data(chain: Chain, plain_calls: Sequence[str]) -> Iterator[tuple[str, str]]:
    has_rows = chain.pipeline.batch is None
    vectorized = len(vectorizing.leading(chain)) if chain.vectorizes and has_rows else 0
    why = None if chain.is_dense else "a column is ragged"  # that keeps later calls off the columns
    calls: list[tuple[str, Operation | None]] = [(each.name, each) for each in chain.operations]
    for number, (name, operation) in enumerate([*calls, *((call, None) for call in plain_calls)]):
        function = operation.function if operation else None
        if name in _COSTS_NOTHING:
            continue
        if number < vectorized or (operation and operation.is_vectorized):
            yield name, f"{_ON_BATCHES}, vectorized"
            has_rows &= name not in _GROUPING
            why = why or (None if name == "map" else f"it follows {name}()")
        elif not has_rows and name != "unbatch":
            yield name, _ON_BATCHES
            own = function and function.has_row_axis and function.why_by_element
            why = why or f"it follows {name}()" + (f", where {own}" if own else "")
        else:
            own = function and function.why_by_element
            unasked = "vectorize is False" if function else "it is tf.data's own"
            yield name, f"{_BY_ROW}, since {own or why or unasked}"
            has_rows, why = name not in _GROUPING, why or f"it follows {name}()"


def _would_gain(chain: Chain) -> bool:
    first = () if chain.vectorizes else vectorizing.leading(chain)
    following = [operation.name for operation in chain.operations[len(first) :]]
    return bool(first) and (chain.pipeline.batch is None or following[:1] == ["unbatch"])
