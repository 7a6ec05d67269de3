"""Feeds damaged cells to the column decoder, under a cap on memory and processor time.

Usage: python -m tests.support.cell_fuzzer SEED ROUNDS. Prints the outcomes' counts as JSON.
"""

import collections
import contextlib
import io
import json
import random
import resource
import sys
import zipfile

import numpy as np
import pyarrow as pa

from petastorm_repeat import _columns as columns
from petastorm_repeat.codecs import CompressedImageCodec, CompressedNdarrayCodec, NdarrayCodec
from petastorm_repeat.unischema import UnischemaField

EXTRA_BYTES = 512 << 20
CPU_SECONDS = 60

SHAPES = [
    "(8, 8)",
    "(64,)",
    "()",
    "(0, 10**9)",
    f"(0, {2**62})",
    f"({2**40}, 0)",
    f"({2**40},)",
    "(-8, -8)",
    "(1,) * 99",
    "8",
]
DTYPES = [
    "'|u1'",
    "'O'",
    "'<U0'",
    "'V0'",
    "'>f8'",
    "'S64'",
    "'M8'",
    "[('a', 'u1')]",
    "[('a', 'O')]",
    "'(8,)u1'",
]


def npy(shape, dtype, values=bytes(64)):
    header = f"{{'descr': {dtype}, 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header + values


def npz(member):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("arr.npy", member)
    return stream.getvalue()


def mutated(cell, rng):
    data = bytearray(cell)
    for _ in range(rng.randint(1, 4)):
        place = rng.randrange(len(data) + 1)
        patch = rng.choice([b"", rng.randbytes(1), b"\xff\xff\xff\x7f", b"\0\0\0\0", b"99999999999"])
        data[place : place + rng.choice([len(patch), len(patch), 1, len(data)])] = patch
    return bytes(data)


def damaged(field, good, rng):
    if isinstance(field.codec, CompressedImageCodec) or rng.random() < 0.6:
        return mutated(good, rng)
    forged = npy(rng.choice(SHAPES), rng.choice(DTYPES), rng.choice([b"", bytes(1), bytes(64)]))
    return forged if isinstance(field.codec, NdarrayCodec) else npz(forged)


def outcome(field, cells):
    """Any exception but a CellError ends the run."""
    try:
        column = columns.decode_column(pa.array(cells, pa.large_binary()), field)
    except columns.CellError as error:
        cause = error.__cause__
        while cause is not None:
            assert not isinstance(cause, MemoryError), cells
            cause = cause.__cause__
        return "refused"
    assert len(columns.to_cells(column, field)) == len(cells)
    for output in (columns.to_batch, columns.to_numbers):
        with contextlib.suppress(columns.CellError):
            assert len(output(column, field)) == len(cells)
    return "decoded"


def main(seed, rounds):
    codecs = [
        NdarrayCodec(),
        CompressedNdarrayCodec(),
        CompressedImageCodec("png"),
        CompressedImageCodec("jpeg"),
    ]
    fields = [
        UnischemaField("c", np.uint8, shape, codec) for codec in codecs for shape in ((8, 8), (None, None))
    ]
    image = np.arange(64, dtype=np.uint8).reshape(8, 8)
    samples = [(field, bytes(field.codec.encode(field, image))) for field in fields]
    with open("/proc/self/statm") as status:
        limit = int(status.read().split()[0]) * resource.getpagesize() + EXTRA_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    rng, counts = random.Random(seed), collections.Counter()
    for _ in range(rounds):
        field, good = rng.choice(samples)
        bad = damaged(field, good, rng)
        counts[outcome(field, rng.choice([[bad], [bad, bad], [good, bad]]))] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
