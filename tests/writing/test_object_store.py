import pyarrow.fs as pafs
import pytest

from petastorm_repeat import make_reader, write_dataset
from petastorm_repeat.etl.dataset_metadata import materialize_dataset
from tests.support import every_codec
from tests.support.s3 import BUCKET, s3_server


@pytest.mark.slow
def test_writing_failing_and_overwriting_on_s3():
    url, schema, rows = f"s3://{BUCKET}/written", every_codec.make_schema(), every_codec.make_rows()
    with s3_server() as server:
        store = {"storage_options": server.storage_options}

        def check(count, num_files):
            with make_reader(url, **store) as reader:
                every_codec.assert_rows(reader, range(count))
            entries = server.filesystem().get_file_info(pafs.FileSelector(BUCKET, recursive=True))
            assert sum(entry.is_file for entry in entries) == num_files

        write_dataset(url, schema, rows, partition_by="part", **store)
        check(24, 4)
        with pytest.raises(ValueError, match="Row 5"):
            write_dataset(url, schema, [*rows[:5], {}], row_group_size_mb=0.001, overwrite=True, **store)
        check(24, 4)
        write_dataset(url, schema, rows[:5], overwrite=True, **store)
        check(5, 2)
        with materialize_dataset(None, url, schema, filesystem_factory=server.filesystem):
            pass
        check(5, 2)
