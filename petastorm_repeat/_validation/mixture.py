"""What an epoch of a mixture should hold. It follows from the earlier epochs, and from no order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from petastorm_repeat._validation import keys
from petastorm_repeat._validation.log import Log, Pass, Run, Sources
from petastorm_repeat._validation.tally import key_codes


def check_keys_differ(table: pa.Table, sources: Sources) -> None:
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


def wanted_in_each(log: Log, groups: Sequence[tuple[Pass, ...]]) -> Iterator[tuple[Run, str | None]]:
    """For each epoch, the right keys that come nearest to its own, and what is wrong with its shares.

    After T rows of a source of n, each row has come T / n times, rounded down or up.
    """
    sources = log.sources
    assert log.expected is not None and sources is not None
    stored = keys.join([log.expected.keys.table()], log.schema)
    sizes = np.maximum(sources.rows, 1)
    taken, absent = np.zeros(len(sizes), np.int64), 0
    so_far: np.ndarray | int = 0
    for group in groups:
        own, delivered = key_codes(stored, keys.join([one.keys.table() for one in group], log.schema))
        # Codes differ from one epoch to the next, so a key goes by its first stored row.
        values, firsts, times = np.unique(own, return_index=True, return_counts=True)
        known = np.searchsorted(values, delivered[np.isin(delivered, values)])
        by_row = np.argsort(firsts)
        firsts, times, seen = firsts[by_row], times[by_row], np.bincount(known, minlength=len(values))[by_row]
        if group[0].number is None or log.lone_shard or len(group) < len(log.workers):
            yield Run(stored.take(np.repeat(firsts, seen))), None
            continue
        owners = np.searchsorted(np.cumsum(sources.rows), firsts, "right")
        counts = np.bincount(owners, seen, len(sizes)).astype(np.int64)
        lacking = max(sources.epoch_rows - int(counts.sum()), 0)
        # A row that is absent has used up its turn, but nothing tells whose it was.
        taken, absent = taken + counts, absent + lacking
        least = 0 if absent else times * (taken // sizes)[owners]
        most = times * -(-(taken + absent) // sizes)[owners]
        wanted = np.clip(seen, np.maximum(least - so_far, 0), np.maximum(most - so_far, 0))
        so_far = so_far + wanted
        is_judged = group[0].number >= sources.since
        yield (
            Run(stored.take(np.repeat(firsts, wanted))),
            _wrong_share(sources, counts, lacking) if is_judged else None,
        )


def _wrong_share(sources: Sources, counts: np.ndarray, lacking: int) -> str | None:
    for name, count, share in zip(sources.names, counts.tolist(), sources.shares, strict=True):
        if not share - 1 - lacking < count < share + 1:
            return f"{count:,} of the source {name!r}, whose share is {share:,.1f}"
    return None
