"""An order in which each batch holds rows of like length."""

import numpy as np

from petastorm_repeat._order.randomness import Purpose, permutation


def bucketed_order(
    lengths: np.ndarray, batch_size: int, batches_per_sort: int, gap: int, key: tuple[int, ...] | None
) -> np.ndarray:
    """Order one window: `gap` rows that finish an open batch, full batches, then the rows left over.

    The rows at both ends are the shortest near them, so a batch that joins two windows wastes little. The
    full batches are shuffled by `key`, except that the one with the longest row comes first.
    """
    sort_rows = batch_size * batches_per_sort
    gap = min(gap, len(lengths))
    head, rest = _split_off_shortest(np.arange(len(lengths)), lengths, gap, sort_rows)
    tail, rest = _split_off_shortest(rest[::-1], lengths, len(rest) % batch_size, sort_rows)
    rest = rest[::-1]
    if not len(rest):
        return np.concatenate([head, tail])
    # Sorts of even size: a small last one would pad badly.
    count = len(rest) // batch_size
    sorts = -(-count // batches_per_sort)
    sort_number = np.arange(len(rest)) // batch_size * sorts // count
    batches = rest[np.lexsort((-lengths[rest], sort_number))].reshape(count, batch_size)
    order = np.arange(count) if key is None else permutation(count, Purpose.BUCKETS, *key)
    longest = np.argmax(lengths[batches[order, 0]])
    order = np.concatenate([order[longest : longest + 1], np.delete(order, longest)])
    return np.concatenate([head, batches[order].ravel(), tail])


def _split_off_shortest(
    rows: np.ndarray, lengths: np.ndarray, count: int, among: int
) -> tuple[np.ndarray, np.ndarray]:
    chosen = np.argsort(lengths[rows[: among + count]], kind="stable")[:count]
    return rows[chosen], np.delete(rows, chosen)
