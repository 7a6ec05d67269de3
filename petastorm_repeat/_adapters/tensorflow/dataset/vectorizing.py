"""With `vectorize=True`, the maps and filters that come first run on batches, and not on each row."""

from __future__ import annotations

import itertools
from dataclasses import replace

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow.calls import as_written
from petastorm_repeat._adapters.tensorflow.dataset import fusing
from petastorm_repeat._adapters.tensorflow.dataset.chain import Chain
from petastorm_repeat._adapters.tensorflow.dataset.operations import Operation, method_operation
from petastorm_repeat._runtime.pipeline import Count

_PIECE_BYTES = 8 << 20
_UNBATCH = method_operation("unbatch", lambda count: count, False)


def leading(chain: Chain) -> tuple[Operation, ...]:
    """The first operations, as far as they could run on any number of rows."""

    def can(operation: Operation) -> bool:
        function = operation.function
        return operation.name == "prefetch" if function is None else function.why_by_element is None

    found = tuple(itertools.takewhile(can, chain.operations))
    return found if any(operation.function for operation in found) else ()


def batch(chain: Chain, size: int, drop_remainder: bool) -> Chain | None:
    """The reader makes the batches, and the maps follow."""
    if not _has_only_leading(chain) or not chain.has_only("map", "prefetch"):
        return fusing.batch(chain, size, drop_remainder)
    batches = fusing.batch(replace(chain, operations=()), size, drop_remainder)
    return batches and replace(batches, operations=_on_batches(chain.operations))


def unbatch(chain: Chain) -> Chain | None:
    """Maps of the reader's batches that treat each row by itself count as maps of its rows.

    They stay first, so they are never given a single row.
    """
    is_of_batches = chain.pipeline.batch is not None and chain.static_batch_size is None
    if not is_of_batches or not _has_only_leading(chain) or not chain.has_only("map", "prefetch"):
        return fusing.unbatch(chain)
    rows = fusing.unbatch(replace(chain, operations=()))
    return rows and replace(rows, operations=chain.operations)


def batch_filtered(chain: Chain, size: int, drop_remainder: bool) -> Chain | None:
    """What the filters have left of each chunk is joined, and never taken apart."""
    if chain.pipeline.batch is not None or not _has_only_leading(chain) or chain.has_only("map", "prefetch"):
        return None
    within_pass = chain.pipeline.passes == 1
    operation = Operation(
        "batch",
        lambda pieces: pieces.rebatch(size, drop_remainder),
        lambda _: Count(),
        within_pass,
        drops_short=0 if drop_remainder and within_pass else None,
        is_vectorized=True,
    )
    return replace(chain.then(operation), rows_per_element=size)


def on_chunks(chain: Chain) -> tuple[Operation, ...] | None:
    """The operations as they are applied to the reader's chunks of rows. None if they start from its rows."""
    first = leading(chain) if chain.vectorizes and chain.pipeline.batch is None else ()
    if not first:
        return None
    row_bytes = max(operation.function.row_bytes for operation in first if operation.function)
    rows = max(_PIECE_BYTES // max(row_bytes, 1), 1)

    def in_pieces(chunks: tf.data.Dataset) -> tf.data.Dataset:
        """A function may make far more of a row than it takes, as one_hot does."""
        return chunks.flat_map(as_written(lambda chunk: tf.data.Dataset.from_tensors(chunk).rebatch(rows)))

    rest = chain.operations[len(first) :]
    unbatching = () if rest and rest[0].is_vectorized else (_UNBATCH,)
    return (Operation("rebatch", in_pieces, lambda count: count), *_on_batches(first), *unbatching, *rest)


def _has_only_leading(chain: Chain) -> bool:
    return chain.vectorizes and 0 < len(leading(chain)) == len(chain.operations)


def _on_batches(operations: tuple[Operation, ...]) -> tuple[Operation, ...]:
    """The cursor reads ahead itself, so a prefetch of single rows is dropped."""
    return tuple(
        Operation(each.name, each.function.on_batches, lambda count: count, is_vectorized=True)
        for each in operations
        if each.function
    )
