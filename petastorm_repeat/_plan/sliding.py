"""tf.data's shuffle, worked out on row numbers so that whole columns can be moved at once.

A buffer has `size` slots. Each row that arrives takes a random slot and pushes out the row that was there.
At the end the buffer is emptied in random order.
"""

from dataclasses import dataclass

import numpy as np

from petastorm_repeat._plan.randomness import Purpose, bits, permutation


@dataclass(frozen=True)
class SlidingOrder:
    size: int
    key: tuple[int, ...]

    def step(self, done: int, arriving: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows pushed out, and the rows then in each slot, when `done` rows have left before.

        Both index the buffer followed by the arriving rows. The order does not depend on how many arrive at
        a time.
        """
        visits = self._slots(done, arriving) << 32
        visits |= np.arange(arriving)
        visits.sort()
        slot, turn = visits >> 32, visits & 0xFFFFFFFF
        row = turn + self.size
        is_repeat = slot[1:] == slot[:-1]
        found = slot.copy()
        np.copyto(found[1:], row[:-1], where=is_repeat)
        pushed_out = np.empty(arriving, np.int64)
        pushed_out[turn] = found
        is_last = np.append(~is_repeat, True)
        staying = np.arange(self.size)
        staying[slot[is_last]] = row[is_last]
        return pushed_out, staying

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
        return ((raw >> np.uint64(32)) * np.uint64(self.size) >> np.uint64(32)).view(np.int64)
