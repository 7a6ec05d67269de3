"""tf.data's shuffle, worked out on row numbers so that whole columns can be moved at once.

A buffer has `size` slots. Each row that arrives takes a random slot and pushes out the row that was there.
At the end the buffer is emptied in random order.
"""

from dataclasses import dataclass

import numpy as np

from petastorm_repeat._order.randomness import Purpose, bits, permutation


@dataclass(frozen=True)
class SlidingOrder:
    size: int
    key: tuple[int, ...]

    def step(self, done: int, arriving: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows pushed out, and the rows then in each slot, when `done` rows have left before.

        Both index the buffer followed by the arriving rows. The order does not depend on how many arrive at
        a time.
        """
        visits = self._slots(done, arriving)
        visits <<= 32
        visits += np.arange(self.size, self.size + arriving)
        visits.sort()
        slot, row = (visits >> 32).astype(np.uint32), visits.astype(np.uint32)
        found = slot.copy()
        found[1:] += (row[:-1] - slot[1:]) * (slot[1:] == slot[:-1])  # the visitor before, if there was one
        pushed_out = np.empty(arriving, np.uint32)
        pushed_out[row - np.uint32(self.size)] = found
        staying = np.arange(self.size, dtype=np.uint32)
        staying[slot] = row  # Of repeated indices the last is kept, which is the last row to arrive.
        return pushed_out, staying

    def last_step(self, done: int, rows: int) -> np.ndarray:
        """The order in which the last `rows` leave: those in the buffer, and those still to arrive."""
        if rows <= self.size:
            return self.drain(rows)
        pushed_out, staying = self.step(done, rows - self.size)
        return np.concatenate([pushed_out, staying[self.drain(self.size)]])

    def drain(self, rows: int) -> np.ndarray:
        return permutation(rows, Purpose.DRAIN, *self.key)

    def restart_point(self, position: int, total: int) -> int:
        """Where to start so that the output is right from `position` on: every slot is refilled by then."""
        start = max(min(position, total - self.size), 0)
        refilled = np.zeros(self.size if start else 0, bool)
        while start and not refilled.all():
            earlier = max(start - self.size, 0)
            refilled[self._slots(earlier, start - earlier)] = True
            start = earlier
        return start

    def _slots(self, first: int, count: int) -> np.ndarray:
        raw = bits(Purpose.SLOTS, *self.key).advance(first).random_raw(count)
        raw >>= np.uint64(32)
        raw *= np.uint64(self.size)
        raw >>= np.uint64(32)
        return raw.view(np.int64)
