"""`mix`: several readers as one, with exact shares."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from petastorm_repeat._checks import optional_whole_number
from petastorm_repeat._mixing import open_mixture
from petastorm_repeat._opening import runtime_of
from petastorm_repeat.reader import Reader

__all__ = ["Mixture", "mix"]

_MOST_SOURCES = 1000


def mix(
    readers: Mapping[str, Reader],
    weights: Mapping[str, float],
    *,
    rows_per_epoch: int | None = None,
    seed: int | None = 0,
) -> Mixture:
    """A reader whose epochs hold a fixed share of each source's rows, evenly spread.

    A source goes on from one epoch to the next where it stood, and starts again when all its rows have come.
    The mixture takes its shard, `virtual_shards`, `num_epochs` and `batch_size` from the readers, which must
    agree on those and on their fields. Its state loads under other weights too.

    Args:
        readers: The sources, by name. Each keeps its own shuffle, selection and transform. Stopping the
            mixture stops them.
        weights: Each source's share of the rows, by the same names. They need not add up to 1.
        rows_per_epoch: The length of an epoch, over all shards. None is that of the sources together.
        seed: Fixes the orders of those readers that have no seed. If it is None, one is drawn.

    Raises:
        ValueError: An argument is not valid, the readers differ, or the length of one cannot be known.
    """
    return Mixture(readers, weights, rows_per_epoch=rows_per_epoch, seed=seed)


class Mixture(Reader):
    """What `mix` returns. A peek does not use up an epoch, since the sources' next rows would be passed over.

    These arguments are as for `mix`: readers, weights, rows_per_epoch and seed.

    Attributes:
        readers: The sources, by name.
        weights: Their weights, as they were given.
        rows_per_epoch: The length of an epoch, over all shards.
    """

    def __init__(
        self,
        readers: Mapping[str, Reader],
        weights: Mapping[str, float],
        *,
        rows_per_epoch: int | None = None,
        seed: int | None = 0,
    ):
        _check(readers, weights)
        # By name, so that a state does not depend on the order of a dict.
        self.readers = {name: readers[name] for name in sorted(readers)}
        self.weights = {name: float(weights[name]) for name in self.readers}
        runtimes: dict[str, Any] = {name: runtime_of(each) for name, each in self.readers.items()}
        rows = optional_whole_number("rows_per_epoch", rows_per_epoch, minimum=1)
        runtime = open_mixture(
            runtimes, list(self.weights.values()), rows, optional_whole_number("seed", seed)
        )
        self.rows_per_epoch = runtime.pipeline.source.units.total_rows
        self._attach(runtime)

    @property
    def table_version(self) -> None:
        """None. Each of the `readers` has its own."""

    def stop(self) -> None:
        """End all reading, by the sources too."""
        super().stop()
        for reader in self.readers.values():
            reader.stop()

    def join(self) -> None:
        """Wait for the threads of a stopped mixture and its sources to end."""
        super().join()
        for reader in self.readers.values():
            reader.join()

    def cleanup_cache(self) -> None:
        """Delete what the sources' disk caches wrote."""
        for reader in self.readers.values():
            reader.cleanup_cache()


def _check(readers: Any, weights: Any) -> None:
    is_named = isinstance(readers, Mapping) and all(isinstance(name, str) for name in readers)
    if not is_named or not 0 < len(readers) <= _MOST_SOURCES or None in map(runtime_of, readers.values()):
        raise ValueError(
            f"readers must be a dict from 1 to {_MOST_SOURCES} names, which are text, to readers from "
            f"make_reader or make_batch_reader, but got {readers!r:.200}."
        )
    if not isinstance(weights, Mapping) or set(weights) != set(readers):
        raise ValueError(f"weights must be a dict with the names {list(readers)}, but got {weights!r:.200}.")
    are_numbers = all(
        isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in weights.values()
    )
    if not are_numbers or not any(weights.values()):
        raise ValueError(f"weights must be numbers of at least 0, and not all 0, but got {weights}.")
