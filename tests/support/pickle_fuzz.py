"""Feeds the pickle loader hostile and damaged input, in a process of its own with capped memory and CPU.

Usage: python -m tests.support.pickle_fuzz SEED COUNT
"""

import datetime as dt
import pickle
import pickletools
import random
import resource
import sys
import warnings
from decimal import Decimal

import numpy as np
import psutil

from petastorm_repeat._schema.stored import RefusedPickleError, dump_indexes, dump_schema, load_schema
from petastorm_repeat.etl.legacy import restricted_loads
from tests.support import every_codec

_FIELD = b"cpetastorm.unischema\nUnischemaField\n"

# Each input, and the reason for which it must be refused.
HOSTILE = [
    (b"N" * (2**24 + 1), "the limit is"),
    (b"N" + b"\x94" * 2_000_001 + b".", "instructions"),
    (b"(" * 1000 + b".", "nested"),
    (b"})" + b"\x85" * 200_000 + b"Ns.", "nested"),
    (b"]q\x00h\x00a.", "contains itself"),
    (b"})" + b"q\x00h\x00\x86" * 60 + b"Ns.", "unfolds"),
    (b"(X\x00\x00\x01\x00" + b"a" * 2**16 + b"q\x00" + b"h\x00" * 50_000 + b"l.", "unfolds"),
    (b"\x8e" + (2**40).to_bytes(8, "little") + b".", "expected"),
    (b"\x8b" + (10**5).to_bytes(4, "little") + b"\x01" * 10**5 + b".", "bits"),
    (b"\x8f(" + b"".join(b"L%d\n" % (i * (2**61 - 1)) for i in range(5000)) + b"\x90.", "same hash"),
    (b"cbuiltins\nbytes\n(L99999999999\ntR.", "int where"),
    (b"cnumpy\ndtype\n(VO8\ntR.", "not a plain"),
    (b"cnumpy\ndatetime64\n(I1\nVs/0\ntR.", "unit of time"),
    (_FIELD + b"(Va\nVM8[s/0]\n)tR.", "str where"),
    (b"\x82\x01.", "EXT1"),
    (b"Pid\n.", "PERSID"),
    (b"Nr\xff\xff\xff\x7f.", "not a Unischema"),
]


def seeds():
    indexers = every_codec.make_indexers()
    for indexer in indexers:
        indexer.build_index(every_codec.make_rows()[:3], 0)
    values = {
        np.datetime64("2020-01-02"): [np.str_("é"), np.arange(4.0).reshape(2, 2), np.timedelta64(1, "s")],
        Decimal("1.5"): (dt.date(2020, 1, 2), dt.datetime(2020, 1, 2), {1, 2}, frozenset([b"x"])),
    }
    schema = every_codec.make_schema().create_schema_view(["price", "png", "matrix"])
    ours = [dump_schema(schema), dump_indexes({indexer.index_name: indexer for indexer in indexers})]
    return [*ours, *ours, *(pickle.dumps(values, protocol) for protocol in (0, 2, 4, 5))]


def instructions(data):
    starts = [position for _, _, position in pickletools.genops(data)]
    return [data[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]


def mutate(rng, parts, pool):
    parts = list(parts)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, kind = rng.randrange(len(parts)), rng.randrange(5)
        if kind == 0:
            del parts[at : at + rng.randint(1, 3)]
        elif kind == 1:
            parts.insert(at, rng.choice(pool))
        elif kind == 2:
            damaged = bytearray(parts[at])
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
            parts[at] = bytes(damaged)
        else:
            parts[at] = rng.choice(pool)
    return b"".join(parts)


def main(seed, count):
    warnings.simplefilter("ignore")
    originals = [instructions(data) for data in seeds()]
    pool = sorted(
        {part for parts in originals for part in parts} | {b"I-1\n", b"L%d\n" % 2**63, b"V\n", b"F1e999\n"}
    )
    cap = psutil.Process().memory_info().vms + 512 * 2**20
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CPU, (60 + count // 100,) * 2)

    for data, reason in HOSTILE:
        try:
            load_schema(data)
        except RefusedPickleError as error:
            assert reason in str(error), (data[:40], str(error))
        else:
            raise AssertionError(f"loaded {data[:40]!r}")

    rng, refused = random.Random(seed), 0
    for _ in range(count):
        data = mutate(rng, rng.choice(originals), pool)
        try:
            restricted_loads(data)
        except RefusedPickleError:
            refused += 1
        except BaseException as error:
            raise AssertionError(f"not refused cleanly: {data!r}") from error
    print(count - refused, refused)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
