"""A source, an order and operators: an immutable value, and the one place that knows a length."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from petastorm_repeat._columns import decoded_row_bytes, is_numeric
from petastorm_repeat._columns.conversion.jagged import JaggedField
from petastorm_repeat._operators.base import BadRow, BlockOperator, PassOperator
from petastorm_repeat._operators.batch import Batch
from petastorm_repeat._operators.drop_short_batch import DropShortBatch
from petastorm_repeat._options import DEFAULT_MEMORY_LIMIT
from petastorm_repeat._order.global_state import split_row
from petastorm_repeat._order.maps.shards import Part
from petastorm_repeat._order.order import Order
from petastorm_repeat._order.ranges import PassContext, Range, Ranges, Reordered, part_of_ranges, size_of
from petastorm_repeat._order.state import State
from petastorm_repeat._samples.base import Samples
from petastorm_repeat._schema.pack import Pack
from petastorm_repeat._schema.unischema import Unischema, UnischemaField
from petastorm_repeat._sources.base import Source

ENDLESS = math.inf


@dataclass(frozen=True)
class Output:
    """What a converter needs to know of finished blocks."""

    schema: Unischema
    ngram: Any
    fields: tuple[UnischemaField, ...]  # the columns of a finished block
    shuffled_fields: Mapping[str, UnischemaField]  # those that the operators of a pass see
    arrow_types: Mapping[str, pa.DataType] = field(default_factory=dict)
    ragged_fields: tuple[str, ...] = ()
    padding_field: str | None = None
    group_fields: frozenset[str] = frozenset()  # These are ragged only because of group_by.
    jagged: Mapping[str, JaggedField] = field(default_factory=dict)  # In a batch, each is a `Jagged`.
    pack: Pack | None = None

    @property
    def is_flat(self) -> bool:
        """Whether a batch is one row of all its packs' tokens."""
        return self.pack is not None and self.pack.flatten

    @property
    def reshaped(self) -> list[str]:
        """The fields whose batches are not made of rows, so that they cannot be cut or joined again."""
        return [each.name for each in self.fields if each.name in self.jagged or self.is_flat]

    def ragged_beside(self, pad_value: Any) -> tuple[str, ...]:
        """The fields that stay ragged, since a `pad_value` pads those of groups."""
        if self.pack is not None and pad_value is not None:
            raise ValueError(
                f"Packs are padded already, so give pad_value={pad_value!r} to the Pack instead."
            )
        numbers = [each.name for each in self.fields if is_numeric(each) and pad_value is not None]
        padded = self.group_fields.intersection(pad_value if isinstance(pad_value, Mapping) else numbers)
        return tuple(name for name in self.ragged_fields if name not in padded)


class Count(NamedTuple):
    """Of one pass; None is unknown."""

    elements: int | None = None
    rows: int | None = None  # the elements that unbatching would give

    def batched(self, size: int | None, drops_short: bool | None) -> Count:
        if self.elements is None or size is None or drops_short is None:
            return Count()
        rows = self.elements - self.elements % size if drops_short else self.elements
        return Count(-(-rows // size), rows)


class Plan(NamedTuple):
    """One pass. Operators that only drop its end stay apart, so that each heir of a state drops its own."""

    ranges: Ranges
    last_operators: tuple[PassOperator, ...]
    context: PassContext

    @property
    def rows(self) -> int:
        return _length(self.last_operators, size_of(self.ranges))


@dataclass(frozen=True)
class Pipeline:
    """The fields stand in the order in which rows meet them."""

    source: Source
    output: Output
    order: Order
    passes: int | None
    before_shuffle: tuple[BlockOperator, ...] = ()  # on each span, as it is stored
    samples: Samples | None = None  # made of those rows. The order then counts them, as its rows.
    operators: tuple[PassOperator, ...] = ()
    worker_slice: Part | None = None  # Cut from the finished order, for consumers that agree on it.
    batch: Batch | None = None  # None: elements are rows.
    after_shuffle: tuple[BlockOperator, ...] = ()  # on each chunk; they keep the length
    why_not_resumable: str | None = None  # A later step that keeps a count of rows from naming a place.
    holds_length: bool = False  # Its rows were counted beforehand, so its operators must keep their number.
    memory_limit: int = DEFAULT_MEMORY_LIMIT

    def adding(self, operator: PassOperator) -> Pipeline:
        return replace(self, operators=(*self.operators, operator))

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.order.parts if self.worker_slice is None else (*self.order.parts, self.worker_slice)

    @property
    def bytes_per_row(self) -> float:
        return self.source.bytes_per_row * (1 if self.samples is None else self.samples.rows_each)

    @property
    def finished_bytes_per_row(self) -> float:
        """An estimate, once it has been decoded and transformed."""
        stored = self.bytes_per_row
        arrays = (field for field in self.output.fields if field.shape)
        return max(stored, sum(decoded_row_bytes(f, stored) if f.codec else _fixed_bytes(f) for f in arrays))

    @property
    def counts_are_known(self) -> bool:
        keeps_length = self.holds_length or all(operator.keeps_length for operator in self.before_shuffle)
        return self.source.counts_are_live and keeps_length

    @property
    def bad_rows(self) -> list[BadRow]:
        operators = (*self.before_shuffle, *self.after_shuffle)
        return self.source.bad_rows + [row for operator in operators for row in operator.bad_rows]

    @property
    def keeps_source_batches(self) -> bool:
        return self.batch is not None and self.batch.size is None

    def plan(self, state: State) -> Plan:
        """Of the pass in which the state stands, from that pass's start."""
        ranges = self.order.ranges(state, state.pass_number)
        context = PassContext(state.seed, state.epoch + state.pass_number, state.rows_before)
        if self.worker_slice in state.parts and state.pass_number < len(state.remaining):
            return Plan(ranges, (), context)  # The rest of a slice is finished, and is not cut again.
        is_same_rest = state.pass_number == 0 and state.parts == self.order.parts
        operators = [self._continuing(op, state.rows_done if is_same_rest else 0) for op in self.operators]
        kept_apart = max((n + 1 for n, op in enumerate(operators) if not op.only_drops_the_end), default=0)
        first, last = tuple(operators[:kept_apart]), tuple(operators[kept_apart:])
        # What an interruption left has been through these operators already, unless they have changed.
        if not all(isinstance(each.order, Reordered) and each.order.operators == first for each in ranges):
            ranges = self._reordered(ranges, first, context)
        if self.worker_slice is None:
            return Plan(ranges, last, context)
        return Plan(part_of_ranges(self._reordered(ranges, last, context), self.worker_slice), (), context)

    def count(self, state: State) -> Count:
        """Of the pass in which the state stands."""
        plan, is_whole = self.plan(state), state.pass_number >= len(state.remaining)
        varies = self.order.reassigns and any(part.batch_size is None for part in self.order.parts)
        if varies or not (self.counts_are_known or not plan.ranges):
            return Count()
        if self.keeps_source_batches:
            return Count(self.order.count_spans(plan.ranges, in_any_epoch=is_whole), plan.rows)
        if self.batch is None:
            return Count(plan.rows)
        is_split = split_row(self.order, plan.ranges) is not None
        return Count(Count(plan.rows + is_split).batched(self.batch.size, False).elements, plan.rows)

    def length(self, state: State, then: Callable[[Count], Count] = lambda count: count) -> float | None:
        """The iteration's number of elements, or ENDLESS, or None where only reading would tell.

        `then` says what a consumer's own steps make of each pass.
        """
        batch = self.batch if self.batch is not None and self.batch.spans_passes else None
        interrupted = len(state.remaining)
        counts = [then(self.count(state.at(number))) for number in range(interrupted + 1)]
        *first, whole = [count.rows if batch else count.elements for count in counts]
        if state.passes is None and whole != 0:
            return ENDLESS
        whole_passes = 0 if state.passes is None else state.passes - interrupted
        if None in first or (whole is None and whole_passes):
            return None
        total = sum(count or 0 for count in first) + (whole or 0) * whole_passes
        return Count(total).batched(batch.size, batch.drops_last).elements if batch else total

    def _continuing(self, operator: PassOperator, rows_done: int) -> PassOperator:
        # Batches that are promised to be full begin anew, wherever the interruption came.
        fills_batches = isinstance(operator, DropShortBatch) and self.batch == Batch(operator.batch_size)
        return operator if fills_batches else operator.continuing(rows_done)

    def _reordered(self, ranges: Ranges, operators: tuple[PassOperator, ...], context: PassContext) -> Ranges:
        if not operators:
            return ranges
        size = _length(operators, size_of(ranges)) if self.counts_are_known else size_of(ranges)
        return (Range(Reordered(ranges, operators, context), 0, size),) if size else ()


def _length(operators: tuple[PassOperator, ...], rows: int) -> int:
    for operator in operators:
        rows = operator.length(rows)
    return rows


def _fixed_bytes(field: UnischemaField) -> int:
    return math.prod(max(size or 0, 0) for size in field.shape) * np.dtype(field.numpy_dtype).itemsize
