"""What was expected and what was delivered: all that a report is computed from, and all that is saved."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from petastorm_repeat._validation import keys
from petastorm_repeat._validation.digest import Digest
from petastorm_repeat._validation.labels import LabelSample


class Run:
    """What keep="samples" keeps: the keys themselves."""

    def __init__(self, table: pa.Table):
        self._table = table
        self.count = table.num_rows

    @classmethod
    def of(cls, table: pa.Table) -> Run:
        return Run(table)

    @classmethod
    def joined(cls, parts: Iterable[Any]) -> Run:
        """One run after another."""
        return Run(keys.join([part.table() for part in parts]))

    def table(self) -> pa.Table:
        return self._table

    def typed(self) -> pa.Table:
        """A table from which the keys' types can be told."""
        return self.table()

    @cached_property
    def digest(self) -> str:
        """A hash of the keys and their order."""
        return keys.digest(self.table())

    @cached_property
    def digest_in_any_order(self) -> str:
        return keys.digest(keys.in_key_order(keys.join([self.table()], keys.shown_schema([self.table()]))))


Kept: TypeAlias = Run | Digest  # Both are immutable, and have the same methods.
KEEPS: dict[str, type[Kept]] = {"samples": Run, "digest": Digest}


class MixtureSources(NamedTuple):
    """A mixture's sources. Its expected keys are theirs, one source after another."""

    names: tuple[str, ...]
    rows: tuple[int, ...]
    shares: tuple[float, ...]  # The rows of each in an epoch.
    since: int = 0  # Earlier epochs come from a loaded state, and may have had other weights.

    @property
    def epoch_rows(self) -> int:
        return round(sum(self.shares))


@dataclass(frozen=True)
class ExpectedKeys:
    keys: Kept
    dataset: str | None = None  # A hash of the files, where the keys were read from files.
    left_out: int = 0  # By all shards together, as shard_remainder="drop" asks.
    padded: bool = False
    transformed: bool = False  # By a function that we did not run.
    share: tuple[int, int] | None = None  # Its index and their number, if `keys` is only a share.
    sources: MixtureSources | None = None

    @property
    def epoch_rows(self) -> int:
        return self.keys.count if self.sources is None else self.sources.epoch_rows


@dataclass(frozen=True)
class Pass:
    number: int | None  # None if it was abandoned.
    keys: Kept
    batch_size: int | None = None  # Given if every batch, the last one too, had this size.
    labels: LabelSample | None = None


@dataclass(frozen=True)
class WorkerLog:
    passes: tuple[Pass, ...]
    shard: tuple[int, int] | None = None
    shard_rows: int | None = None
    allow_missing: int = 0
    # Set if it drops a short batch of unknown length, for which allow_missing holds the largest possible.
    whole_batches: int | None = None
    bad_keys: pa.Table | None = None  # Of the rows that its reader has skipped or padded.
    ranks: int = 1  # Whose steps it has recorded together.

    def broke_a_batch(self, one: Pass) -> bool:
        """Whether the pass lacks more than the short batch and the caller's own allowance can explain."""
        size = self.whole_batches
        return size is not None and -one.keys.count % size > self.allow_missing - (size - 1)


@dataclass(frozen=True)
class Log:
    key_names: tuple[str, ...]  # Empty for a function.
    schema: pa.Schema
    expected: ExpectedKeys | None
    workers: tuple[WorkerLog, ...]
    merged: bool = False
    keep: str = "samples"

    @property
    def lone_shard(self) -> WorkerLog | None:
        """The worker, if this is one shard's own log, of which nothing tells which rows it should hold."""
        return None if self.merged or self.workers[0].shard is None else self.workers[0]

    @property
    def bad_keys(self) -> set[Any]:
        tables = [worker.bad_keys for worker in self.workers if worker.bad_keys is not None]
        return set(keys.Keys(keys.join(tables, self.schema))) if tables else set()

    @property
    def sources(self) -> MixtureSources | None:
        return self.expected.sources if self.expected else None

    @property
    def allow_missing(self) -> int:
        left_out = self.expected.left_out if self.expected and not self.lone_shard else 0
        return left_out + sum(worker.allow_missing for worker in self.workers)


def merge_logs(logs: Sequence[Log], labels: Sequence[str]) -> Log:
    first = logs[0]
    for log, label in zip(logs[1:], labels[1:], strict=True):
        difference = _difference(first, log)
        if difference:
            raise ValueError(
                f"Only reports of the same dataset can be merged, but {labels[0]} and {label} are of "
                f"different datasets or keys: {difference}. Give every worker's validator the same `key`, "
                "and the whole dataset or its own reader as `expected`."
            )
    filled = [log.schema for log in logs if any(p.keys.count for w in log.workers for p in w.passes)]
    schema = keys.common_schema(filled) if filled else first.schema
    workers = tuple(worker for log in logs for worker in log.workers)
    expected = first.expected and whole_of([log.expected for log in logs if log.expected])
    return replace(first, schema=schema, expected=expected, workers=workers, merged=True)


def whole_of(given: Sequence[ExpectedKeys]) -> ExpectedKeys:
    """Adds up the workers' shares of the expected keys, if shares are what they have."""
    first = given[0]
    if first.share is None:
        return first
    shares, count = {each.share: each.keys for each in given}, first.share[1]
    if absent := [index for index in range(count) if (index, count) not in shares]:
        raise ValueError(
            f"All {count} shares of the expected keys are needed, but {len(absent)} are absent, such as "
            f"share {absent[0]}. Give each worker its own `share`, and merge all their reports at once."
        )
    return replace(first, keys=first.keys.joined(shares[index, count] for index in range(count)), share=None)


def _difference(one: Log, other: Log) -> str | None:
    if one.keep != other.keep:
        return f"they were made with keep={one.keep!r} and keep={other.keep!r}"
    if one.key_names and other.key_names and one.key_names != other.key_names:
        return f"their key fields are {list(one.key_names)} and {list(other.key_names)}"
    if one.expected is None or other.expected is None:
        return None if one.expected is other.expected else "only one was told what to expect"
    ours, theirs = one.expected, other.expected
    if (ours.share and ours.share[1]) != (theirs.share and theirs.share[1]):
        return f"they were made with share={ours.share} and share={theirs.share}"
    if ours.share == theirs.share and ours.keys.count != theirs.keys.count:
        return f"they expect {ours.keys.count:,} and {theirs.keys.count:,} samples"
    if ours.share == theirs.share and ours.keys.digest_in_any_order != theirs.keys.digest_in_any_order:
        return "they expect different keys"
    if ours.dataset and theirs.dataset and ours.dataset != theirs.dataset:
        return "their keys were read from files with different contents"
    return None
