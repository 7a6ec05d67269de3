"""A mixture of several readers."""

from __future__ import annotations

import bisect
import math
import numbers
import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from petastorm_repeat._checks import warn_caller, whole_number
from petastorm_repeat._opening import runtime_of
from petastorm_repeat._operators.fields import ngram_schemas
from petastorm_repeat._order.randomness import Purpose, bits, draw_seed
from petastorm_repeat.reader import Reader

__all__ = ["WeightedSamplingReader"]

_END = object()
_BATCHES_TO_WEIGH, _UNEQUAL = 4, 1.5  # One short batch among so many is not taken for a skew.


class WeightedSamplingReader:
    """Takes each element, a row or a batch, from one of `readers`, drawn with the given weights.

    As in Petastorm, it ends when a drawn reader has nothing left, so the others' last rows go unread. With
    `until_all_exhausted=True` it goes on with the rest, and delivers every row of every reader.

    The draws depend only on `seed` and on the number of earlier passes. Without a seed they follow from the
    readers' seeds, so seeded readers make a reproducible mixture. Threads may share it.
    For exact shares of the rows, with a length and a state, use `mix`.

    Over batch readers it weighs batches. If you load states into its readers, the first loop of a dataset or
    loader goes on from them. If that one stops early, the next raises an error until you call `reset()`.
    Those read ahead, so the readers' states can be saved only while you loop over this object itself.

    Args:
        readers: Two or more, with the same fields.
        probabilities: One weight for each reader. They need not add up to 1.
        seed: Fixes the draws.
        until_all_exhausted: Whether to go on when a reader has ended.

    Raises:
        ValueError: The readers differ in their fields, or a weight is missing or negative.
    """

    _draws: Any
    _open_weights: list[float]  # 0 for a reader that is exhausted

    def __init__(
        self,
        readers: Sequence[Reader],
        probabilities: Sequence[float],
        *,
        seed: int | None = None,
        until_all_exhausted: bool = False,
    ) -> None:
        self._readers: list[Any] = list(readers)
        self._until_all_exhausted = bool(until_all_exhausted)
        _check_readers(self._readers)
        if jagged := [
            n for each in map(runtime_of, self._readers) if each for n in each.pipeline.output.reshaped
        ]:
            raise ValueError(
                f"WeightedSamplingReader cannot take the Jagged or flat fields {jagged}. Use mix."
            )
        self._weights = _checked_weights(list(probabilities), len(self._readers), self._until_all_exhausted)
        self.seed = _seed_of(self._readers) if seed is None else whole_number("seed", seed)
        first = self._readers[0]
        self.schema, self.ngram, self.batched_output = first.schema, first.ngram, first.batched_output
        self.ragged_fields = tuple(
            name for each in self._readers for name in getattr(each, "ragged_fields", ())
        )
        self._step_schemas = {} if self.ngram is None else ngram_schemas(self.ngram, self.schema)
        self._lock = threading.Lock()
        self._passes = 0
        # Each reader's batches and their rows, until they have been weighed.
        self._tally = [[0, 0] for _ in self._readers] if self.batched_output else None
        self._rewind()

    def __iter__(self) -> WeightedSamplingReader:
        return self

    def __next__(self) -> Any:
        with self._lock:
            if self._draws is None:
                self._is_resuming = self.has_loaded_state
                self._draws = bits(Purpose.SHARDS, self.seed, self._passes)
                self._passes += 1
            while any(self._open_weights):
                bounds = list(accumulate(self._open_weights))
                index = bisect.bisect_right(bounds, (self._draws.random_raw() >> 11) / 2**53 * bounds[-1])
                element = next(self._readers[index], _END)
                self._weigh(index, element)
                if element is not _END:
                    return element if index == 0 else self._like_the_first(element)
                self._open_weights[index] = 0.0
                if not self._until_all_exhausted:
                    self._open_weights = []
            self._has_ended, self._is_resuming = True, False
            raise StopIteration

    def next(self) -> Any:
        """The next element, as `next(mixture)` gives it."""
        return self.__next__()

    def __len__(self) -> int:
        """Known only for row readers of known length with `until_all_exhausted`; otherwise a TypeError."""
        sizes: list[Any] = [
            (getattr(r, "num_rows", None), getattr(r, "num_epochs", None)) for r in self._readers
        ]
        if not self._until_all_exhausted or self.batched_output or any(None in size for size in sizes):
            raise TypeError(
                "A mixture has a length only with until_all_exhausted=True and row readers of known length."
            )
        return sum(math.prod(size) for size in sizes)

    def __bool__(self) -> bool:
        return True

    @property
    def last_row_consumed(self) -> bool:
        """Whether `next` has raised StopIteration."""
        return self._has_ended

    @property
    def has_loaded_state(self) -> bool:
        """Whether it is unread, and one of its readers will go on from a state that has been loaded."""
        return self._draws is None and any(getattr(each, "has_loaded_state", False) for each in self._readers)

    def reset(self) -> None:
        """Reset every reader and begin a new pass, with new draws. It works at any time."""
        with self._lock:
            for reader in self._readers:
                reader.reset()
            self._rewind()

    def stop(self) -> None:
        """Stop every reader."""
        for reader in self._readers:
            reader.stop()

    def join(self) -> None:
        """Wait for the threads of every reader to end."""
        for reader in self._readers:
            reader.join()

    def cleanup_cache(self) -> None:
        """Delete what the readers' disk caches wrote."""
        for reader in self._readers:
            if hasattr(reader, "cleanup_cache"):
                reader.cleanup_cache()

    def __enter__(self) -> WeightedSamplingReader:
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self.stop()
        self.join()
        self.cleanup_cache()

    def _rewind(self) -> None:
        self._draws = None  # Made at the first element, so that an unread pass uses no number.
        self._open_weights, self._has_ended = list(self._weights), False
        self._is_resuming = False  # It has gone on from its readers' loaded states, and has not ended.

    def _weigh(self, index: int, element: Any) -> None:
        """Warns once if the batches differ so much in size that the weights do not hold for rows."""
        if self._tally is None:
            return
        if element is not _END:
            self._tally[index] = [self._tally[index][0] + 1, self._tally[index][1] + len(element[0])]
        drawn = [each for each, weight in zip(self._tally, self._weights, strict=True) if weight]
        if min(batches for batches, _ in drawn) < (1 if element is _END else _BATCHES_TO_WEIGH):
            return
        sizes, self._tally = [round(rows / batches) for batches, rows in drawn], None
        if max(sizes) > _UNEQUAL * min(sizes):
            warn_caller(
                f"WeightedSamplingReader weighs batches, but its readers' batches have about {sizes} rows, "
                "so the shares of the rows are not the weights. Use petastorm_repeat.mix, or give the "
                "readers one batch_size."
            )

    def _like_the_first(self, element: Any) -> Any:
        """The element in the first reader's class and field order, since tf.data goes by position."""
        if self.ngram is None:
            return self.schema.make_namedtuple(**element._asdict())
        return {
            step: self._step_schemas[step].make_namedtuple(**row._asdict()) for step, row in element.items()
        }


def _check_readers(readers: list[Any]) -> None:
    if len(readers) < 2:
        raise ValueError(f"A mixture needs two readers or more, but got {len(readers)}. Use one as it is.")
    for what, describe in (
        ("batched_output", lambda reader: reader.batched_output),
        ("fields", lambda reader: sorted(reader.schema.fields)),
        ("NGram", lambda reader: _ngram_names(reader.ngram)),
    ):
        first, *others = map(describe, readers)
        for number, other in enumerate(others, 1):
            if other != first:
                raise ValueError(
                    f"All readers of a mixture must have the same {what}, but reader 0 has {first} and "
                    f"reader {number} has {other}."
                )


def _ngram_names(ngram: Any) -> dict[int, list[str]] | None:
    return ngram and {step: sorted(ngram.get_field_names_at_timestep(step)) for step in ngram.fields}


def _checked_weights(weights: list[Any], readers: int, needs_all: bool) -> list[float]:
    if len(weights) != readers:
        raise ValueError(f"Each reader needs one probability, but got {readers} readers and {weights}.")
    are_numbers = all(
        isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf for weight in weights
    )
    if not are_numbers or not any(weights):
        raise ValueError(f"probabilities must be numbers of at least 0, not all 0, but got {weights}.")
    if needs_all and not all(weights):
        raise ValueError(
            f"until_all_exhausted=True reads every reader, but a probability in {weights} is 0. "
            "Leave that reader out."
        )
    return [float(weight) for weight in weights]


def _seed_of(readers: list[Any]) -> int:
    seeds = [getattr(reader, "seed", None) for reader in readers]
    if None in seeds:
        return draw_seed()
    return int(bits(Purpose.SHARDS, 0, *seeds).random_raw() >> 11)  # type: ignore[arg-type]
