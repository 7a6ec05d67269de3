"""What an epoch of a mixture should hold. It follows from the earlier epochs, and from no order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from petastorm_repeat._validation import keys
from petastorm_repeat._validation.judging.tally import key_codes
from petastorm_repeat._validation.log import Log, MixtureSources, Pass, Run


def check_keys_differ(table: pa.Table, sources: MixtureSources) -> None:
    codes, owners = key_codes(table, table[:0])[0], np.repeat(np.arange(len(sources.rows)), sources.rows)
    order = np.argsort(codes, kind="stable")
    shared = np.flatnonzero((np.diff(codes[order]) == 0) & (np.diff(owners[order]) != 0))
    if len(shared):
        first, second = order[shared[0] : shared[0] + 2]
        raise ValueError(
            f"In a mixture a key must tell its source, but {sources.names[owners[first]]!r} and "
            f"{sources.names[owners[second]]!r} both have {keys.Keys(table)[first]!r}. Add a column to the "
            "key."
        )


class Wanted(NamedTuple):
    keys: Run  # The right keys that come nearest to the epoch's own.
    wrong_share: str | None
    most_bad: int  # How many of the absent rows may be bad ones.


def wanted_in_each(log: Log, groups: Sequence[tuple[Pass, ...]]) -> Iterator[Wanted]:
    """After T rows of a source of n, each row has come T / n times, rounded down or up.

    An absent row has used up its turn too, so T is known only between bounds.
    """
    sources, bad_keys = log.sources, log.bad_keys
    assert log.expected is not None and sources is not None
    stored = keys.join([log.expected.keys.table()], log.schema)
    sizes, shares = np.maximum(sources.rows, 1), np.array(sources.shares)
    may_be_bad = np.zeros(len(stored), bool)
    if bad_keys:
        may_be_bad[:] = [key in bad_keys for key in keys.Keys(stored)]
    fewest_turns = most_turns = np.zeros(len(sizes), np.int64)
    has_lost_rows = False
    so_far: np.ndarray | int = 0
    for group in groups:
        firsts, times, seen = _counts(stored, keys.join([one.keys.table() for one in group], log.schema))
        owners, is_bad = np.searchsorted(np.cumsum(sources.rows), firsts, "right"), may_be_bad[firsts]
        counts, bad_rows, bad_seen = (
            np.bincount(owners, each, len(sizes)).astype(np.int64)
            for each in (seen, times * is_bad, seen * is_bad)
        )
        if group[0].number is None or log.lone_shard or len(group) < len(log.workers):
            most_bad = int(bad_rows @ (np.ceil(shares / sizes) + 1))
            yield Wanted(Run(stored.take(np.repeat(firsts, seen))), None, most_bad)
            continue
        lacking, is_judged = max(sources.epoch_rows - int(counts.sum()), 0), group[0].number >= sources.since
        bounds = (np.floor(shares), np.ceil(shares)) if is_judged else (counts, counts + lacking)
        fewest_absent, most_absent = (np.clip(each - counts, 0, lacking).astype(np.int64) for each in bounds)
        rounds_done = fewest_turns // sizes
        fewest_turns, most_turns = fewest_turns + counts + fewest_absent, most_turns + counts + most_absent
        rounds_begun = -(-most_turns // sizes)
        most_bad = int(np.clip(bad_rows * (rounds_begun - rounds_done) - bad_seen, 0, most_absent).sum())
        # Nothing tells whose turn a lost row had, so from then on no row is known to be overdue.
        has_lost_rows |= lacking > (0 if log.allow_missing else most_bad)
        least = 0 if has_lost_rows else times * (fewest_turns // sizes)[owners] * ~is_bad
        most = times * rounds_begun[owners]
        wanted = np.clip(seen, np.maximum(least - so_far, 0), np.maximum(most - so_far, 0))
        so_far = so_far + wanted
        wrong_share = _wrong_share(sources, counts, lacking) if is_judged else None
        yield Wanted(Run(stored.take(np.repeat(firsts, wanted))), wrong_share, most_bad)


def _counts(stored: pa.Table, delivered: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of each stored key: its first row, how often it is stored, and how often it came."""
    own, came = key_codes(stored, delivered)
    values, firsts, times = np.unique(own, return_index=True, return_counts=True)
    known = np.searchsorted(values, came[np.isin(came, values)])
    by_row = np.argsort(firsts)  # Codes differ from one epoch to the next.
    return firsts[by_row], times[by_row], np.bincount(known, minlength=len(values))[by_row]


def _wrong_share(sources: MixtureSources, counts: np.ndarray, lacking: int) -> str | None:
    for name, count, share in zip(sources.names, counts.tolist(), sources.shares, strict=True):
        if not share - 1 - lacking < count < share + 1:
            return f"{count:,} of the source {name!r}, whose share is {share:,.1f}"
    return None
