"""Lines up the workers' passes as epochs, and has each compared with what was expected."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._validation.judging.digest_tally import DigestReference
from petastorm_repeat._validation.judging.mixture import wanted_in_each
from petastorm_repeat._validation.judging.outcome import Outcome
from petastorm_repeat._validation.judging.tally import Reference, Tally
from petastorm_repeat._validation.log import Log, Pass

_REFERENCES: dict[str, Any] = {"samples": Reference, "digest": DigestReference}


@dataclass(frozen=True)
class Comparison:
    runs: tuple[Any, ...]  # Of the kind that the reference takes.
    cover: bool


Tallier = Callable[[Reference, Sequence[Comparison]], Sequence[Tally]]


class LocalTallier:
    """Remembers the last report's tallies, so that a report after each epoch compares only the new one."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], Tally] = {}

    def __call__(self, reference: Reference, comparisons: Sequence[Comparison]) -> list[Tally]:
        names = [(reference.pieces, reference.schema, each) for each in comparisons]
        known: dict[tuple[object, ...], Tally] = {}
        for name, each in zip(names, comparisons, strict=True):
            known[name] = self._known.get(name) or reference.tally(each.runs, cover=each.cover)
        self._known = known
        return [known[name] for name in names]


def judge(log: Log, tallier: Tallier) -> list[Outcome]:
    groups = _line_up(log)
    is_whole = [group[0].number is not None and len(group) == len(log.workers) for group in groups]
    standard = None if log.expected or True not in is_whole else groups[is_whole.index(True)]
    pieces = [log.expected.keys] if log.expected else [one.keys for one in standard or ()]
    shard, bad_keys = log.lone_shard, log.bad_keys
    comparisons = [
        Comparison(tuple(one.keys for one in group), group[0].number is not None and shard is None)
        for group in groups
    ]
    shares: Sequence[str | None] = [None] * len(groups)
    # A lone shard cannot name what it lacks, so any bad row may be among that.
    most_bad: Sequence[int] = [len(bad_keys) if shard else 0] * len(groups)
    tallies: Sequence[Tally]
    if log.sources and groups:
        wanted, shares, most_bad = zip(*wanted_in_each(log, groups), strict=True)
        tallies = [
            replace(
                Reference([run], log.schema).tally(each.runs, cover=each.cover), wanted=log.sources.epoch_rows
            )
            for run, each in zip(wanted, comparisons, strict=True)
        ]
    else:
        tallies = tallier(_REFERENCES[log.keep](pieces, log.schema), comparisons) if comparisons else []

    epochs: list[Outcome] = []
    previous: tuple[Pass, ...] | None = None
    for group, whole, tally, wrong_share, bad in zip(
        groups, is_whole, tallies, shares, most_bad, strict=True
    ):
        count = sum(one.keys.count for one in group)
        expected_count = shard.shard_rows if shard else tally.wanted if pieces else None
        # Where some workers lack the epoch, the others may still have delivered all of it.
        complete = whole or (group[0].number is not None and bool(pieces) and count >= tally.wanted)
        epochs.append(
            Outcome(
                passes=group,
                schema=log.schema,
                tally=tally if pieces else _each_wanted_once(tally),
                complete=complete,
                expected_count=expected_count,
                allow_missing=_allowance(log, group),
                same_order=_same_order(group, previous) if complete and previous else None,
                has_positions=group is not standard and not log.sources,
                bad_keys=bad_keys,
                most_unnamed_bad=bad,
                wrong_share=wrong_share,
            )
        )
        previous = group if complete else previous
    return epochs


def _line_up(log: Log) -> list[tuple[Pass, ...]]:
    passes = [one for worker in log.workers for one in worker.passes]
    if len(log.workers) == 1:
        return [(one,) for one in passes]
    by_number: dict[int, list[Pass]] = {}
    for one in passes:
        if one.number is not None:
            by_number.setdefault(one.number, []).append(one)
    abandoned: list[tuple[Pass, ...]] = [(one,) for one in passes if one.number is None]
    return [tuple(by_number[number]) for number in sorted(by_number)] + abandoned


def _allowance(log: Log, group: tuple[Pass, ...]) -> int:
    """One worker's loss must not hide in what the others were allowed and did not need."""
    own = ((worker, one) for worker in log.workers if worker.whole_batches for one in worker.passes)
    is_broken = any(worker.broke_a_batch(one) and one in group for worker, one in own)
    return 0 if is_broken else log.allow_missing


def _same_order(group: tuple[Pass, ...], previous: tuple[Pass, ...]) -> bool:
    return [one.keys.digest for one in group] == [one.keys.digest for one in previous]


def _each_wanted_once(tally: Tally) -> Tally:
    """Keeps only the repeats: where nothing is expected, every key would count as unexpected."""
    faults = tally.faults.filter(pc.field("seen") > 1)
    once = pa.repeat(pa.scalar(1, pa.int64()), faults.num_rows)
    return replace(tally, faults=faults.set_column(faults.column_names.index("wanted"), "wanted", once))
