"""Every random choice, derived from a seed and a path.

A seed's order is part of the state format. So this module uses only what NumPy promises never to change:
SeedSequence, a bit generator's raw stream, and RandomState's methods. Generator's methods may change.
"""

import enum
import secrets

import numpy as np


class Purpose(enum.IntEnum):
    SHARDS = 1
    GROUPS = 2
    WINDOW = 3
    SLOTS = 4
    DRAIN = 5
    BUCKETS = 6
    ELEMENTS = 7
    TURNS = 8
    SOURCES = 9
    ROWS = 10


def draw_seed() -> int:
    return secrets.randbits(53)  # Survives JSON readers that hold numbers as doubles.


def bits(purpose: Purpose, seed: int, *path: int) -> np.random.PCG64:
    # A fixed width for each number keeps (1, 0) apart from (2**32,).
    words = [(number >> shift) & 0xFFFFFFFF for number in (purpose, *path) for shift in (0, 32)]
    return np.random.PCG64(np.random.SeedSequence(abs(seed) * 2 + (seed < 0), spawn_key=words))


def permutation(size: int, purpose: Purpose, seed: int, *path: int) -> np.ndarray:
    return np.random.RandomState(bits(purpose, seed, *path)).permutation(size)
