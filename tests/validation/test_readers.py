"""A URL or a reader as what is expected. Each case states the keys itself, so neither side is the oracle."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from petastorm_repeat import EpochValidator, TransformSpec, make_batch_reader, make_reader
from petastorm_repeat.ngram import NGram
from petastorm_repeat.predicates import in_lambda, in_negate, in_reduce, in_set
from petastorm_repeat.selectors import SingleIndexSelector
from petastorm_repeat.validation import EpochReport, assert_exact_epochs
from tests.support.datasets import write_ids

pytestmark = [pytest.mark.both, pytest.mark.filterwarnings("ignore::UserWarning")]

both_readers = pytest.mark.parametrize("make", [make_reader, make_batch_reader])


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    columns = {"name": lambda i: f"n{i}", "age": lambda i: i % 3 or None, "time": lambda i: i + i // 4}
    return write_ids(tmp_path_factory.mktemp("data"), [5, 0, 7, 3, 8], **columns)


def expected_keys(key, expected):
    validator = EpochValidator(key, expected)
    validator.record(0, [])
    return EpochReport.merge([validator.report()]).epochs[0].missing


def shard_reports(url, count, make=make_reader, change=list, **options):
    reports = []
    for index in range(count):
        with make(url, cur_shard=index, shard_count=count, seed=0, **options) as reader:
            validator = EpochValidator("id", reader)
            for epoch in range(2):
                reader.set_epoch(epoch)
                list(validator.watch(change(reader.epoch(epoch))))
        reports.append(validator.report())
    return reports


def test_a_url_gives_the_stored_keys(url):
    assert expected_keys("id", f"file://{url}") == list(range(23))
    assert expected_keys("age", url) == [1] * 8 + [2] * 7 + [None] * 8
    assert expected_keys(["id", "name"], url)[:2] == [(0, "n0"), (1, "n1")]


@pytest.mark.parametrize(
    ("key", "right"),
    [
        (lambda row: row.id * 2, list(range(0, 46, 2))),
        (lambda row: f"{row['name']}!", sorted(f"n{i}!" for i in range(23))),
        (lambda row: row.name[::-1], sorted(f"n{i}"[::-1] for i in range(23))),
        (lambda batch: [int(i) + 1 for i in batch.id], list(range(1, 24))),
    ],
)
def test_a_key_function_is_run_on_the_stored_rows(url, key, right):
    assert expected_keys(key, url) == right


def test_partition_columns_are_keys_and_filters_leave_other_folders_unopened(tmp_path):
    for year in (2020, 2021):
        write_ids(tmp_path / f"year={year}", [2])
    assert expected_keys(["year", "id"], tmp_path) == [(2020, 0), (2020, 1), (2021, 0), (2021, 1)]
    (tmp_path / "year=2020" / "part-00000.parquet").write_bytes(b"not Parquet")
    with make_reader(str(tmp_path), filters=[("year", "=", 2021)]) as reader:
        assert expected_keys(["year", "id"], reader) == [(2021, 0), (2021, 1)]
    with pytest.raises(OSError, match="year=2020/part-00000"):
        EpochValidator("id", tmp_path)


@pytest.mark.slow
@both_readers
@pytest.mark.parametrize(
    ("key", "options", "right"),
    [
        ("id", {"shuffle_buffer_size": 8}, list(range(23))),
        ("id", {"filters": [[("id", "<", 2)], [("name", "=", "n20")]]}, [0, 1, 20]),
        ("id", {"predicate": in_negate(in_set({1, 2}, "age"))}, list(range(0, 23, 3))),
        ("id", {"predicate": in_lambda(["id"], lambda i: i % 10 == 1)}, [1, 11, 21]),
        ("id", {"predicate": in_lambda(["name"], lambda name: name.endswith("2"))}, [2, 12, 22]),
        (
            "row",
            {"row_id_field": "row", "filters": [("id", ">", 19)], "schema_fields": ["name"]},
            [20, 21, 22],
        ),
        ("age", {"fill_nulls": {"age": -1}, "filters": [("id", "<", 3)]}, [-1, 1, 2]),
        ("id", {"transform_spec": TransformSpec(lambda rows: rows, removed_fields=["age"])}, list(range(23))),
    ],
)
def test_a_readers_selection_is_honoured(url, make, key, options, right):
    with make(url, **options) as reader:
        assert expected_keys(key, reader) == right
        assert [epoch.count for epoch in assert_exact_epochs(reader, key, reader).epochs] == [len(right)] * 2


def test_predicates_that_take_only_frames_can_be_combined(url):
    listed = in_lambda(["id"], lambda ids: ids.isin([1, 2, 3]))
    predicate = in_reduce([in_negate(listed), in_set(range(6), "id")], all)
    with make_batch_reader(url, predicate=predicate) as reader:
        assert expected_keys("id", reader) == [0, 4, 5]


def test_a_selector_on_a_dataset_that_petastorm_wrote(shared_data):
    url = str(shared_data / "petastorm-legacy" / "0.7.6")
    with make_reader(url, ["id"], rowgroup_selector=SingleIndexSelector("id", [7])) as reader:
        keys = assert_exact_epochs(reader, "id", reader).epochs[0].samples
    assert 7 in keys and len(keys) < 100


@pytest.mark.parametrize(
    ("overlap", "spans", "right"),
    [
        (True, None, [1, 2, 3, 5, 6, 7, 9, 10, 11, 13, 14, 15, 17, 18, 19, 21, 22]),
        (False, None, [1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21]),
        (True, False, [1, 2, 3, 6, 7, 9, 10, 11, 13, 14, 17, 18, 19, 21, 22]),
        (False, False, [1, 3, 6, 9, 11, 13, 17, 19, 21]),
    ],
)
def test_an_ngrams_windows_are_keyed_by_their_first_step_with_the_field(url, overlap, spans, right):
    with make_reader(
        url, NGram({0: ["name"], 1: ["id"]}, 1, "time", overlap, span_row_groups=spans)
    ) as reader:
        assert expected_keys("id", reader) == right
        assert assert_exact_epochs(reader, "id", reader).ok


@pytest.mark.slow
@both_readers
@pytest.mark.parametrize(
    ("options", "counts", "missing"),
    [
        ({}, [6, 6, 6, 5], 0),
        ({"reshard_each_epoch": True}, [6, 6, 6, 5], 0),
        ({"shard_remainder": "pad"}, [6, 6, 6, 5], 0),
        ({"shard_remainder": "drop"}, [5, 5, 5, 5], 3),
        ({"shard_remainder": "drop", "filters": [("id", "<", 9)]}, [2, 2, 2, 2], 1),
        ({"predicate": in_set(range(8), "id")}, [6, 2, 0, 0], 0),
    ],
)
def test_right_shards_pass_alone_and_merged(url, make, options, counts, missing):
    reports = shard_reports(url, 4, make, **options)
    assert [(report.ok, report.epochs[1].count) for report in reports] == [(True, count) for count in counts]
    merged = EpochReport.merge(reports)
    assert (merged.ok, [len(epoch.missing) for epoch in merged.epochs]) == (True, [missing] * 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: list(rows)[1:], "has 11 samples of 12 expected"),
        (lambda rows: [*rows, {"id": 22}], "has 13 samples of 12 expected"),
        (lambda rows: [{"id": 99}, *list(rows)[1:]], r"1 unexpected \(99\)"),
        (lambda rows: [{"id": 22}, {"id": 22}, *list(rows)[2:]], r"1 repeated \(22\)"),
    ],
)
def test_one_shard_checks_repeats_strangers_and_its_count(url, change, message):
    report = shard_reports(url, 2, change=change)[0]
    assert report.epochs[0].missing == []
    with pytest.raises(AssertionError, match=message):
        report.assert_exact()


def test_the_merge_checks_cover(url):
    first, _, last = shard_reports(url, 3)
    merged = EpochReport.merge([first, last])
    assert merged.epochs[0].missing == list(range(8, 16))
    with pytest.raises(AssertionError, match="no report from shard 1 of 3"):
        merged.assert_exact()


def test_dropping_the_remainder_excuses_no_further_loss(url):
    reports = shard_reports(url, 4, shard_remainder="drop")
    short = shard_reports(url, 4, change=lambda rows: list(rows)[1:], shard_remainder="drop")
    assert not EpochReport.merge([short[0], *reports[1:]]).ok


def test_padding_whose_flag_was_dropped_is_named(url):
    reports = shard_reports(
        url, 2, change=lambda rows: [{"id": row.id} for row in rows], shard_remainder="pad"
    )
    with pytest.raises(AssertionError, match="Keep the field is_padding"):
        EpochReport.merge(reports).assert_exact()


def test_a_stored_column_called_is_padding_is_data(tmp_path):
    url = write_ids(tmp_path, [4], is_padding=lambda i: i > 1)
    with make_reader(url) as reader:
        assert assert_exact_epochs(reader, "id", reader).epochs[0].count == 4


def test_a_readers_own_drop_final_batch_is_allowed(url):
    with make_batch_reader(url, ["id"], batch_size=5, drop_final_batch=True) as reader:
        assert [len(epoch.missing) for epoch in assert_exact_epochs(reader, "id", reader).epochs] == [3, 3]


def test_a_mistake_of_the_reader_is_caught(url, monkeypatch):
    from petastorm_repeat._sources.parquet.manifest import Manifest

    read = Manifest.read

    def first_row_twice(self, group, *arguments):
        table = read(self, group, *arguments)
        return table.take([0, 0, *range(2, table.num_rows)]) if group == 0 else table

    monkeypatch.setattr(Manifest, "read", first_row_twice)
    with (
        make_reader(url) as reader,
        pytest.raises(AssertionError, match=r"1 repeated \(0\); 1 missing \(1\)"),
    ):
        assert_exact_epochs(reader, "id", reader)


def test_a_transform_that_drops_rows_is_named(url):
    spec = TransformSpec(lambda frame: frame[frame["id"] % 2 == 0])
    with (
        make_batch_reader(url, ["id"], transform_spec=spec) as reader,
        pytest.raises(AssertionError, match="TransformSpec"),
    ):
        assert_exact_epochs(reader, "id", reader)


def test_what_cannot_be_expected_is_refused(url, tmp_path):
    with pytest.raises(ValueError, match=r"'idd' is not a column.*'id', 'name'"):
        EpochValidator("idd", url)
    with pytest.raises(ValueError, match="Pass the key's field name"):
        EpochValidator(lambda pair: pair[1], url)
    pq.write_table(pa.table({"x": [0.5]}), tmp_path / "floats.parquet")
    with pytest.raises(TypeError, match="row_id_field"):
        EpochValidator("x", tmp_path)
    with contextlib.ExitStack() as stack:
        spec = TransformSpec(lambda row: {**row, "id": -row["id"]}, edit_fields=[("id", np.int64, (), False)])
        with pytest.raises(ValueError, match=r"TransformSpec makes \['id'\]"):
            EpochValidator("id", stack.enter_context(make_reader(url, transform_spec=spec)))
        with pytest.raises(ValueError, match="endless"):
            assert_exact_epochs(stack.enter_context(make_reader(url, num_epochs=None)), "id")
