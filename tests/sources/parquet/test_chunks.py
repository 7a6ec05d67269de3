"""pyarrow aborts the process on some damage to a footer, so a child process meets it."""

import contextlib
import multiprocessing
from decimal import Decimal
from itertools import product

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from petastorm_repeat._sources.parquet.chunks import check_chunks, chunk_statistics
from petastorm_repeat._sources.parquet.filters import Filters
from petastorm_repeat.errors import DataReadError
from tests.support.stores import manifest_of, write

pytestmark = [pytest.mark.slow, pytest.mark.both]


def as_data(path):
    try:
        manifest = manifest_of(path)
        for name, value in {"i": 1, "s": "a", "d": Decimal("1.5")}.items():
            with contextlib.suppress(ValueError):  # The column may have another name or type now.
                (filters := Filters([(name, "=", value)])).check(manifest.arrow_schema)
                for group in range(len(manifest.group_rows)):
                    filters.verdict(manifest, group)
        for group in range(len(manifest.group_rows)):
            manifest.read(group, manifest.arrow_schema.names)
    except DataReadError as error:
        assert path.name in str(error)


def as_footer_alone(path):
    with contextlib.suppress(OSError, ValueError, IndexError, pa.ArrowException):
        check_chunks(metadata := pq.read_metadata(path))
        for leaf in range(metadata.num_columns):
            chunk_statistics(metadata, 0, leaf)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_no_flipped_bit_in_a_footer_ends_the_process(tmp_path):
    rows = {"i": [1, None], "s": ["a", None], "l": [[1], None], "d": [Decimal("1.5")] * 2}
    if pa.__version__.startswith("14."):  # It also crashes on a decimal's statistics that lack one bound.
        del rows["d"]
    whole = (path := write(tmp_path / "damaged", rows, store_schema=False)).read_bytes()
    end = whole.rindex(b"parquet-cpp")  # The writer's name comes after the columns.

    def flip_each():
        start = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
        for at, bit in product(
            range(start, end), (2, 4)
        ):  # These change a small number, and a list's length.
            damaged = bytearray(whole)
            damaged[at] ^= 1 << bit
            path.write_bytes(damaged)
            as_data(path)
            as_footer_alone(path)

    child = multiprocessing.get_context("fork").Process(target=flip_each, daemon=True)
    child.start()
    child.join(200)
    assert child.exitcode == 0
