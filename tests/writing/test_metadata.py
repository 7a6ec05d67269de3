import json
import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from petastorm_repeat import make_batch_reader, make_reader, write_dataset
from petastorm_repeat.etl import metadata_util, petastorm_generate_metadata
from petastorm_repeat.etl.dataset_metadata import (
    ROW_GROUPS_PER_FILE_KEY,
    PetastormMetadataError,
    PetastormMetadataGenerationError,
    get_schema,
    get_schema_from_dataset_url,
    infer_or_load_unischema,
    load_row_groups,
    materialize_dataset,
)
from petastorm_repeat.etl.petastorm_generate_metadata import generate_petastorm_metadata
from petastorm_repeat.etl.rowgroup_indexers import SingleFieldIndexer
from petastorm_repeat.etl.rowgroup_indexing import build_rowgroup_index, get_row_group_indexes
from petastorm_repeat.selectors import SingleIndexSelector
from petastorm_repeat.unischema import Unischema, UnischemaField
from petastorm_repeat.utils import DecodeFieldError, add_to_dataset_metadata, run_in_subprocess
from tests.support import every_codec
from tests.support.datasets import ids_of, write_ids
from tests.support.faulty_disk import snapshot

pytestmark = [pytest.mark.both, pytest.mark.filterwarnings("ignore:.*make_batch_reader")]
IDS = Unischema("Ids", [UnischemaField("id", np.int64, ())])


@pytest.fixture
def importable_schema(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("module")
    (folder / "my_schemas.py").write_text(
        "from tests.support.every_codec import make_schema\nS = make_schema()\n"
    )
    monkeypatch.syspath_prepend(folder)
    return "my_schemas.S"


def dataset_at(url):
    with make_batch_reader(url) as reader:
        return reader.dataset


def stamp(url, schema=IDS, **options):
    with materialize_dataset(None, url, schema, **options):
        pass


def select(url, index, value):
    with make_reader(url, rowgroup_selector=SingleIndexSelector(index, [value])) as reader:
        return sorted(ids_of(reader))


def test_plain_parquet_gets_a_schema_and_counts(tmp_path):
    url = write_ids(tmp_path, [2, 3, 1, 4])
    with pytest.raises(PetastormMetadataError, match="no stored schema"):
        get_schema(dataset_at(url))
    assert infer_or_load_unischema(dataset_at(url))._name == "inferred_schema"
    stamp(url)
    dataset = dataset_at(url)
    assert get_schema(dataset)._name == infer_or_load_unischema(dataset)._name == "Ids"
    counts = json.loads(dataset.common_metadata.metadata[ROW_GROUPS_PER_FILE_KEY])
    assert counts == {"part-00000.parquet": 3, "part-00003.parquet": 1}
    pieces = [(os.path.basename(piece.path), piece.row_group) for piece in load_row_groups(dataset)]
    assert pieces == [(name, group) for name, count in counts.items() for group in range(count)]


def test_a_schema_that_does_not_fit_the_files(tmp_path):
    write_ids(tmp_path / "k=a", [2])
    with pytest.raises(PetastormMetadataError, match="does not fit"):
        stamp(tmp_path, Unischema("S", [IDS.id, UnischemaField("k", np.int64, ())]))
    assert not (tmp_path / "_common_metadata").exists()
    with pytest.warns(UserWarning, match="'absent'"):
        stamp(tmp_path, Unischema("S", [IDS.id, UnischemaField("absent", np.int64, ())]))
    with pytest.raises(ValueError, match="Pass the folder"):
        stamp(tmp_path / "k=a" / "part-00000.parquet")


def test_a_summary_lists_every_file_and_is_kept_current(tmp_path):
    def summarised():
        summary = pq.read_metadata(tmp_path / "_metadata")
        return [summary.row_group(i).column(0).file_path for i in range(summary.num_row_groups)]

    write_ids(tmp_path / "k=1", [2, 3])
    stamp(tmp_path, use_summary_metadata=True)
    assert summarised() == ["k=1/part-00000.parquet"] * 2
    write_ids(tmp_path / "k=0", [1])
    generate_petastorm_metadata(None, tmp_path)
    assert summarised() == ["k=0/part-00000.parquet"] + ["k=1/part-00000.parquet"] * 2
    write_ids(tmp_path / "k=2", [1], extra=float)
    before = snapshot(tmp_path)
    with pytest.raises(PetastormMetadataGenerationError, match="k=2"):
        generate_petastorm_metadata(None, tmp_path)
    assert snapshot(tmp_path) == before


def test_indexes_add_up_and_last_while_the_files_do(tmp_path):
    url = write_ids(tmp_path, [2, 0, 3, 1], odd=lambda i: i % 2)
    with pytest.raises(ValueError, match="build_rowgroup_index"):
        get_row_group_indexes(dataset_at(url))
    indexer = SingleFieldIndexer("id", "id")
    build_rowgroup_index(url, None, [indexer])
    build_rowgroup_index(url, None, [SingleFieldIndexer("odd", "odd")])
    stamp(url, Unischema("S", [IDS.id, IDS.id._replace(name="odd")]))
    assert indexer.indexed_values == []
    assert list(get_row_group_indexes(dataset_at(url))) == ["id", "odd"]
    assert select(url, "id", 3) == [2, 3, 4]

    shutil.copy(tmp_path / "part-00003.parquet", tmp_path / "added-first.parquet")
    with pytest.warns(UserWarning, match="indexes were dropped"):
        build_rowgroup_index(url, None, [indexer])
    assert list(get_row_group_indexes(dataset_at(url))) == ["id"]
    assert select(url, "id", 3) == [2, 3, 4]

    (tmp_path / "added-first.parquet").unlink()
    with pytest.warns(UserWarning, match="indexes were dropped"):
        generate_petastorm_metadata(None, url)
    with pytest.raises(ValueError, match="no row-group indexes"):
        get_row_group_indexes(dataset_at(url))


def test_an_index_keeps_large_integers_beside_nulls(tmp_path):
    url = write_ids(tmp_path, [2], big=lambda i: 2**53 + 1 if i else None)
    build_rowgroup_index(url, None, [SingleFieldIndexer("big", "big")])
    assert get_row_group_indexes(dataset_at(url))["big"].indexed_values == [2**53 + 1]


@pytest.mark.parametrize(
    "indexers", [[], ["id"], [SingleFieldIndexer("a", "typo")], [SingleFieldIndexer("a", "id")] * 2]
)
def test_bad_indexers_are_refused(tmp_path, indexers):
    with pytest.raises(ValueError, match="but got"):
        build_rowgroup_index(write_ids(tmp_path, [2]), None, indexers)


def test_a_cell_that_cannot_be_indexed_names_its_file(tmp_path):
    url = write_ids(tmp_path, [2], words=lambda i: b"junk")
    stamp(url, every_codec.make_schema().create_schema_view(["id", "words"]))
    with pytest.raises(DecodeFieldError, match=r"part-00000\.parquet.*'words'"):
        build_rowgroup_index(url, None, [SingleFieldIndexer("words", "words")])


@pytest.mark.parametrize("partition_by", [(), ["part", "level"]])
@pytest.mark.parametrize("damage", [None, b"", b"PAR1 stump"])
def test_lost_or_damaged_metadata_is_written_anew(tmp_path, importable_schema, damage, partition_by):
    write_dataset(tmp_path, every_codec.make_schema(), every_codec.make_rows(), partition_by=partition_by)
    sidecar = tmp_path / "_common_metadata"
    sidecar.unlink() if damage is None else sidecar.write_bytes(damage)
    (tmp_path / "._common_metadata.crc").write_bytes(b"stale")
    arguments = ["--dataset_url", tmp_path.as_uri(), "--master", "local[1]"]
    with pytest.raises(SystemExit, match="unischema_class must name one"):
        petastorm_generate_metadata._main(arguments)
    petastorm_generate_metadata._main([*arguments, "--unischema_class", importable_schema])
    with make_reader(tmp_path) as reader:
        every_codec.assert_rows(reader)
    assert not (tmp_path / "._common_metadata.crc").exists()


@pytest.mark.parametrize("name", ["my_schemas.Absent", "my_schemas.make_schema", "no such thing"])
def test_a_name_that_is_no_schema(tmp_path, importable_schema, name):
    with pytest.raises(ValueError, match=name):
        generate_petastorm_metadata(None, write_ids(tmp_path, [1]), name)


@pytest.mark.legacy
def test_regenerating_makes_an_old_dataset_readable_by_petastorm(tmp_path, shared_data):
    import petastorm

    folder = shutil.copytree(
        shared_data / "petastorm-legacy" / "0.4.0", tmp_path / "old", copy_function=shutil.copyfile
    )
    for path in [folder, *folder.glob("*/")]:
        path.chmod(0o755)
    generate_petastorm_metadata(None, folder)
    with petastorm.make_reader(folder.as_uri(), reader_pool_type="dummy") as reader:
        assert sorted(ids_of(reader)) == list(range(100))
    assert 42 in select(folder, "id", 42)


def test_added_entries_keep_each_other_and_the_schema(tmp_path):
    stamp(write_ids(tmp_path, [1]))
    dataset = dataset_at(tmp_path)
    add_to_dataset_metadata(dataset, "first", "é")
    add_to_dataset_metadata(dataset, b"second", b"\xff")
    entries = pq.read_schema(tmp_path / "_common_metadata").metadata
    assert (entries[b"first"], entries[b"second"]) == ("é".encode(), b"\xff")
    assert get_schema_from_dataset_url(tmp_path).id == IDS.id


def test_printing_the_metadata(tmp_path, capsys):
    url = write_ids(tmp_path, [1, 1])
    stamp(url)
    build_rowgroup_index(url, None, [SingleFieldIndexer("a", "id"), SingleFieldIndexer("b", "id")])
    metadata_util._main(["--dataset-url", url, "--print-values", "--skip-index", "b"])
    assert (
        capsys.readouterr().out
        == f"{IDS}\nIndex a on id: 2 values\n  0: row groups [0]\n  1: row groups [1]\n"
    )


def test_run_in_subprocess():
    pid, total = run_in_subprocess(lambda a, b: (os.getpid(), a + b), 1, b=2)
    assert (pid != os.getpid(), total) == (True, 3)
    with pytest.raises(ZeroDivisionError):
        run_in_subprocess(divmod, 1, 0)
