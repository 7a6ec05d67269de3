"""`mix`: several readers as one, with exact shares."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Mapping
from typing import Any

from petastorm_repeat._checks import optional_whole_number, whole_number
from petastorm_repeat._mixing import open_mixture
from petastorm_repeat._opening import reordered_runtime, runtime_of
from petastorm_repeat._options import Bytes
from petastorm_repeat._order.order import Order
from petastorm_repeat._runtime.memory import fitting_virtual_shards
from petastorm_repeat.errors import NoDataAvailableError
from petastorm_repeat.reader import Location, Reader, make_reader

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
            mixture stops them. They share the largest of their memory limits.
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
        self.rows_per_epoch = runtime.pipeline.order.units.total_rows
        self._attach(runtime)

    @property
    def table_version(self) -> dict[str, int] | None:  # type: ignore[override]
        """By name, the version of each source that is a table. None if none is."""
        versions = {name: each.table_version for name, each in self.readers.items()}
        return {name: version for name, version in versions.items() if version is not None} or None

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


def _open_for_training(
    url: Location | Mapping[str, Location],
    weights: Mapping[str, float] | None,
    rows_per_epoch: int | None,
    *,
    virtual_shards: int | None,
    shuffle_buffer_size: int | Mapping[str, int],
    table_version: Any = None,
    since_version: Any = None,
    **options: Any,
) -> Reader:
    """For the one-call functions: a location, or a mixture of several, with virtual shards that fit.

    One `shuffle_buffer_size` is divided equally, so that a state loads under other weights.
    """
    _check_locations(url, weights, rows_per_epoch)
    urls: Any = url if isinstance(url, Mapping) else {"": url}
    versions = _by_name(url, "table_version", table_version)
    starts = _by_name(url, "since_version", since_version)
    ranks, seed, sizes = options.get("shard_count") or 1, options.get("seed"), shuffle_buffer_size
    if not isinstance(sizes, Mapping):
        size = -(-whole_number("shuffle_buffer_size", sizes, minimum=0) // len(urls))
        sizes = dict.fromkeys(urls, Bytes(size) if isinstance(sizes, Bytes) else size)
    with contextlib.ExitStack() as opened:
        readers = {}
        for name, each in urls.items():
            own: dict[str, Any] = {
                "table_version": versions.get(name),
                "since_version": starts.get(name),
                "shuffle_buffer_size": sizes.get(name, 0),
            }
            readers[name] = make_reader(each, virtual_shards=virtual_shards or ranks, **own, **options)
            opened.callback(readers[name].stop)
        runtimes: dict[str, Any] = {name: runtime_of(reader) for name, reader in readers.items()}
        pipelines = [runtime.pipeline for runtime in runtimes.values()]
        if weights is None and since_version is not None and options.get("require_non_empty", True):
            _check_new_rows(pipelines[0].order)
        count = virtual_shards or fitting_virtual_shards(pipelines, ranks, pipelines[0].memory_limit)
        for name, reader in readers.items():
            # A mixture gives each of its sources a seed of its own.
            runtime = reordered_runtime(
                runtimes[name], seed if weights is None else None, count, sizes.get(name, 0)
            )
            reader._attach(runtime)  # noqa: SLF001
        made = (
            readers[""]
            if weights is None
            else mix(readers, weights, rows_per_epoch=rows_per_epoch, seed=seed)
        )
        opened.pop_all()
    return made


def _check_locations(url: Any, weights: Any, rows_per_epoch: Any) -> None:
    if not isinstance(url, Mapping):
        if weights is not None or rows_per_epoch is not None:
            raise ValueError(
                "weights and rows_per_epoch need a dict of locations by name, such as {'web': 'data/web', "
                f"'books': 'data/books'}}, but got {url!r:.200}."
            )
        return
    if not 0 < len(url) <= _MOST_SOURCES or not all(isinstance(name, str) for name in url):
        raise ValueError(
            f"A dict of locations needs 1 to {_MOST_SOURCES} names of text, but got {url!r:.200}."
        )
    if readers := [name for name, each in url.items() if isinstance(each, Reader)]:
        raise ValueError(f"The dict needs locations, but {readers} are readers. Pass mix(readers, weights).")
    _check_weights(url, weights)


def _check_new_rows(order: Order) -> None:
    """No rank may have a step, or all must: the others would wait for one that has none."""
    if order.shard.remainder == "keep" and 0 < (rows := order.units.total_rows) < order.shard.count:
        raise NoDataAvailableError(
            f"Every rank needs a row for a step, but since_version leaves {rows} for {order.shard.count} "
            "ranks. Use fewer ranks, or pass shard_remainder='pad' and leave out the rows with is_padding."
        )


def _by_name(url: Any, option: str, version: Any) -> Mapping[str, Any]:
    """Each location's own version. A single location has an empty name."""
    if not isinstance(url, Mapping):
        return {"": version}
    if version is not None and not (isinstance(version, Mapping) and set(version) <= set(url)):
        raise ValueError(
            f"For several locations, {option} must be a dict by the names {list(url)}, but got "
            f"{version!r:.200}."
        )
    return version or {}


def _check(readers: Any, weights: Any) -> None:
    is_named = isinstance(readers, Mapping) and all(isinstance(name, str) for name in readers)
    if not is_named or not 0 < len(readers) <= _MOST_SOURCES or None in map(runtime_of, readers.values()):
        raise ValueError(
            f"readers must be a dict from 1 to {_MOST_SOURCES} names, which are text, to readers from "
            f"make_reader or make_batch_reader, but got {readers!r:.200}."
        )
    _check_weights(readers, weights)


def _check_weights(readers: Mapping[str, Any], weights: Any) -> None:
    if not isinstance(weights, Mapping) or set(weights) != set(readers):
        raise ValueError(f"weights must be a dict with the names {list(readers)}, but got {weights!r:.200}.")
    are_numbers = all(
        isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in weights.values()
    )
    if not are_numbers or not any(weights.values()):
        raise ValueError(f"weights must be numbers of at least 0, and not all 0, but got {weights}.")
