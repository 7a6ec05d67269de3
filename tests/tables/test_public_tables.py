"""Tables that Spark, Flink and Impala wrote."""

import datetime

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from petastorm_repeat import make_reader
from petastorm_repeat._validation.expected.table_rows import table_batches
from petastorm_repeat.errors import DataReadError
from tests.support.iceberg import moved_table
from tests.support.reading import values_in
from tests.support.tables import in_any_order, stored

GOLDEN = [
    *("basic-with-inserts-merge", "data-reader-escaped-chars", "data-reader-partition-values"),
    *("data-reader-timestamp_ntz-id-mode", "dv-partitioned-with-checkpoint", "kernel-timestamp-pst"),
    *("log-replay-dv-key-cases", "log-replay-special-characters", "table-with-columnmapping-mode-name"),
    *("time-travel-schema-changes-b", "v2-checkpoint-parquet"),
]


@pytest.mark.filterwarnings("ignore:The reader is empty")
@pytest.mark.parametrize("name", GOLDEN)
def test_a_golden_delta_table_has_its_expected_rows(shared_data, name):
    folder = shared_data / "delta" / name
    found, expected = stored(folder / "delta"), pq.read_table(folder / "expected")
    assert found.column_names == expected.column_names
    if name == "data-reader-partition-values":
        # Its log has these times with no zone. They were written, and are expected, at 7 hours behind UTC.
        # Those of kernel-timestamp-pst have no zone either, but are expected in UTC, as deltalake reads both.
        times = pc.subtract(expected["as_timestamp"], datetime.timedelta(hours=7))
        expected = expected.set_column(expected.column_names.index("as_timestamp"), "as_timestamp", times)
    # Spark's int96 has no zone.
    fields = [
        found.field(each.name) if pa.types.is_timestamp(each.type) else each for each in expected.schema
    ]
    assert in_any_order(found) == in_any_order(expected.cast(pa.schema(fields)))
    assert stored(DeltaTable(folder / "delta")) == found
    assert {len(values) for values in values_in(folder / "delta").values()} == {len(expected)}
    origin = make_reader(folder / "delta").dataset.listing.origin
    theirs = [row for batch in table_batches(origin, found.column_names) for row in batch.to_pylist()]
    assert in_any_order(theirs) == in_any_order(found)


def test_deletion_vectors_of_iceberg_version_3(shared_data):
    table = moved_table(shared_data / "iceberg" / "iceberg_v3_deletion_vectors", "v3.metadata.json")
    assert stored(table)["i"].to_pylist() == [1, 3, 5]
    assert stored(table, table_version=table.snapshots()[0].snapshot_id)["i"].to_pylist() == [1, 2, 3, 4, 5]
    origin = make_reader(table).dataset.listing.origin
    assert sorted(i for batch in table_batches(origin, ["i"]) for i in batch["i"].to_pylist()) == [1, 3, 5]


def test_equality_deletes_are_refused(shared_data):
    with pytest.raises(ValueError, match="has equality deletes, which cannot be read"):
        make_reader(moved_table(shared_data / "iceberg" / "iceberg_v2_delete_equality", "v4.metadata.json"))


def test_a_local_metadata_file_leads_to_no_other_store(shared_data):
    with pytest.raises(DataReadError, match="If the table was moved"):
        make_reader(shared_data / "iceberg" / "iceberg_v2_delete_equality" / "metadata" / "v4.metadata.json")


@pytest.mark.parametrize("name", ["log-replay-dv-key-cases", "data-reader-timestamp_ntz-id-mode"])
def test_the_list_of_a_tables_files_is_refused(shared_data, name):
    files = DeltaTable(shared_data / "delta" / name / "delta").file_uris()
    with pytest.raises(
        ValueError, match=r"(It deletes 3 of the rows|mapped columns).*own folder or a DeltaTable"
    ):
        make_reader(files)
