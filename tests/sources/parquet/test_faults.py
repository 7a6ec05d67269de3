"""Damaged files, and files that change under a reader."""

import datetime
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from petastorm_repeat._sources.layouts.listing import list_dataset
from petastorm_repeat._sources.parquet.filters import Filters
from petastorm_repeat._sources.parquet.footer import CHECKS_PAGES
from petastorm_repeat._sources.parquet.manifest import load_manifest
from petastorm_repeat.errors import DataReadError
from tests.support.stores import manifest_of, table_of, write

pytestmark = pytest.mark.both

READS = {
    "read": lambda manifest, columns: manifest.read(0, columns),
    "stream": lambda manifest, columns: pa.concat_tables(manifest.stream(0, columns, 2)),
}
either_way = pytest.mark.parametrize("read", READS.values(), ids=READS)


def rewrite(path, columns):
    """With the same size, so that only the time shows it."""
    before = path.stat()
    assert write(path, columns, compression="none").stat().st_size == before.st_size
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"id,x\n1,2\n", r"not a Parquet file.*glob"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:4], "truncated"),
        (lambda data: data[:-4] + b"PARE", "encrypted"),
        (lambda data: data[:-8] + b"\xff\xff\xff\xffPAR1", "claims a footer"),
        (lambda data: data[:-108] + bytes(100) + data[-8:].replace(data[-8:-4], b"\x20\0\0\0"), "Restore"),
    ],
)
def test_a_bad_file_is_named_when_the_dataset_is_opened(tmp_path, damage, message):
    (tmp_path / "bad").write_bytes(damage(write(tmp_path / "good", {"id": [1]}).read_bytes()))
    with pytest.raises(DataReadError, match=f"{tmp_path}/bad: .*{message}"):
        manifest_of(tmp_path)


def test_a_summary_is_not_taken_for_data(tmp_path):
    summary = pq.read_metadata(write(tmp_path / "a", {"id": [1]}))
    summary.set_file_path("a")
    summary.write_metadata_file(tmp_path / "copy_metadata")
    with pytest.raises(DataReadError, match="copy_metadata: it only describes other files"):
        manifest_of(tmp_path)


def test_a_footer_longer_than_the_first_guess(tmp_path):
    table = pa.table({"id": [1]}).replace_schema_metadata({"filler": "x" * 200_000})
    assert table_of(write(tmp_path / "f", table))["id"].to_pylist() == [1]


@either_way
def test_a_damaged_page_names_its_column(tmp_path, read):
    path = write(tmp_path / "f", {"good": range(99), "bad": range(99)}, use_dictionary=False)
    data, start = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(0).column(1).data_page_offset
    data[start : start + 20] = b"\xff" * 20
    path.write_bytes(data)
    with pytest.raises(DataReadError, match=f"column 'bad' in row group 0 of {path}.*damaged"):
        read(manifest_of(path), ["good", "bad"])


@either_way
@pytest.mark.skipif(not CHECKS_PAGES, reason="this pyarrow cannot check page checksums")
def test_one_flipped_bit_under_a_checksum(tmp_path, read):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    path = write(tmp_path / "f", {"text": ["a", "needle", "z"]}, **options)
    path.write_bytes(path.read_bytes().replace(b"needle", b"needme"))
    with pytest.raises(DataReadError, match=f"column 'text' in row group 0 of {path}.*checksum"):
        read(manifest_of(path), ["text"])


@either_way
@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: path.unlink(), "was removed"),
        (lambda path: os.truncate(path, 20), "was changed from"),
        (lambda path: write(path, {"other": ["a"] * 50}), "was changed from"),
        (lambda path: rewrite(path, {"id": [4, 5, 6]}), "was rewritten"),
    ],
)
def test_a_file_that_changes_after_the_listing(tmp_path, change, message, is_released, read):
    path = write(tmp_path / "f", {"id": [1, 2, 3]}, compression="none")
    listing = list_dataset(tmp_path)
    manifest = load_manifest(listing)
    if is_released:
        manifest.release()
    change(path)
    with pytest.raises(DataReadError, match=f"{path} {message}.*new reader"):
        read(manifest, ["id"])
    with pytest.raises(DataReadError, match=f"{path} {message}"):
        load_manifest(listing)


def test_a_file_rewritten_in_the_middle_of_a_stream(tmp_path):
    path = write(tmp_path / "f", {"id": [1, 2, 3]}, compression="none")
    pieces = manifest_of(path).stream(0, ["id"], 1)
    next(pieces)
    rewrite(path, {"id": [4, 5, 6]})
    with pytest.raises(DataReadError, match="was rewritten"):
        next(pieces)


@either_way
@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: [t], lambda t: {"n": 1, "times": [t]}])
def test_int96_is_right_or_raises(tmp_path, wrap, read):
    def stored(*years):
        # Midnight before 1970: pyarrow 14 writes any other time there with a negative time of day.
        moments = (datetime.datetime(year, 1, 2, microsecond=int(year > 1970)) for year in years)
        values = [None, *map(wrap, moments)]
        return values, manifest_of(write(tmp_path / "f", {"t": values}, use_deprecated_int96_timestamps=True))

    values, manifest = stored(1678, 1969, 2262)
    assert read(manifest, ["t"])["t"].to_pylist() == values
    for year in (1, 1677, 2263, 9999):
        with pytest.raises(DataReadError, match=r"/f: column 't' has an int96.*int96_unit='us'"):
            read(stored(2000, 2001, year)[1], ["t"])


def test_the_public_test_files(shared_data):
    folder = shared_data / "parquet-testing"
    faulty = {"int96_from_spark.parquet": "int96", "datapage_v1-corrupt-checksum.parquet": "checksum"}
    files = sorted(folder.glob("*.parquet"))
    assert len(files) > 20
    for path in files:
        if not CHECKS_PAGES and path.name.startswith(("datapage_v1-corrupt", "float16", "concatenated")):
            continue  # pyarrow 14 has no checksums, half precision or gzip with several members
        if path.name in faulty:
            with pytest.raises(DataReadError, match=f"{path.name}: .*{faulty[path.name]}"):
                table_of(path)
        else:
            # As text, in which NaN equals NaN.
            assert repr(table_of(path).to_pydict()) == repr(pq.read_table(path).to_pydict()), path.name


@pytest.mark.parametrize(("value", "stored_type"), [("a", b"\x0c"), (1, b"\x04")])
def test_a_column_whose_footer_contradicts_the_schema_does_not_abort(tmp_path, value, stored_type):
    path = write(tmp_path / "f", {"c": [value]}, store_schema=False)
    # In Thrift: the chunk's metadata opens, its type follows, then its list of encodings.
    head, found, tail = path.read_bytes().rpartition(b"\x1c\x15" + stored_type + b"\x19")
    assert found
    path.write_bytes(head + b"\x1c\x15\x02\x19" + tail)
    if isinstance(value, str):
        with pytest.raises(DataReadError, match="type in its footer differs"):
            manifest_of(path)
    else:
        assert Filters([("c", "=", 5)]).verdict(manifest_of(path), 0) is None
