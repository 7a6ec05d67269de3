"""The validator, the command line, the one-call loader and tf.data, on tables."""

import json
from itertools import islice

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from petastorm_repeat import EpochValidator, make_batch_reader, make_reader
from petastorm_repeat._sources.tables import delta as our_delta
from petastorm_repeat.cli import main
from petastorm_repeat.predicates import in_lambda
from petastorm_repeat.validation import assert_exact_epochs
from tests.support import delta, iceberg
from tests.support.stores import write

ROWS = pa.table({"id": range(20), "name": [f"n{i}" for i in range(20)], "x": [None, 1] * 10})
LIVE = list(range(3, 20))


@pytest.fixture
def folder(tmp_path):
    write_deltalake(tmp_path, ROWS, configuration=delta.VECTORS | {"delta.columnMapping.mode": "name"})
    delta.delete_by_vectors(tmp_path, lambda _: [0, 1, 2])
    return tmp_path


@pytest.fixture(params=["delta", "iceberg"])
def table(request, tmp_path):
    if request.param == "delta":
        return DeltaTable(request.getfixturevalue("folder"))
    table = iceberg.new_table(tmp_path, ROWS.schema)
    table.append(ROWS)
    iceberg.delete_positions(table, lambda _: [0, 1, 2])
    return table


def test_the_validator_agrees(table):
    chosen = {"filters": [("x", "=", 1)], "predicate": in_lambda(["id"], lambda i: i > 8)}
    for key, options in [("name", chosen), ("row", {"row_id_field": "row"}), (lambda row: row.id, {})]:
        with make_batch_reader(table, fill_nulls={"x": 0}, **options) as reader:
            assert_exact_epochs(reader, key, reader)
    assert_exact_epochs(make_reader(table), "id", table)
    with pytest.raises(ValueError, match="Use a stored column as the key"):
        EpochValidator("row", make_reader(table, row_id_field="row", **chosen))
    with pytest.raises(ValueError, match="'absent' is not a column"):
        EpochValidator("absent", table)


@pytest.mark.parametrize("key", ["id", "row"])
def test_the_validator_catches_a_reader_that_ignores_deletes(folder, monkeypatch, key):
    monkeypatch.setattr(our_delta.DeltaFile, "deleted_positions", lambda *_: our_delta.NONE_DELETED)
    with make_reader(folder, row_id_field="row") as reader, pytest.raises(AssertionError):
        assert_exact_epochs(reader, key, reader)


def test_the_command_line(folder, tmp_path_factory, capsys):
    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    facts = run("inspect", folder)
    assert (facts["rows"], facts["table_version"]) == (17, 1)
    assert {each["name"]: each["nulls"] for each in facts["columns"]} == {"id": 0, "name": 0, "x": 8}
    assert run("inspect", folder, "--table-version", 0)["rows"] == 20
    assert run("audit", folder, "--shard-count", 2, "--table-version", "2999-01-01T00:00")["ok"]
    splits = tmp_path_factory.mktemp("splits")
    write(splits / "train.parquet", ROWS[:5])
    write(splits / "test.parquet", ROWS[5:])
    assert run("inspect", splits, "--split", "train")["rows"] == 5
    assert run("audit", splits, "--split", "train", "--key", "id")["ok"]


@pytest.mark.slow
def test_the_loader_reopens_the_version_of_a_state_unless_it_was_given_one(table):
    from petastorm_repeat.pytorch import make_parquet_loader

    loader = make_parquet_loader(table, 4, schema_fields=["id"])
    head, state = list(islice(loader, 2)), json.loads(json.dumps(loader.state_dict()))
    table.delete("id > 10")
    later = make_parquet_loader(table, 4, schema_fields=["id"])
    pinned = make_parquet_loader(table, 4, schema_fields=["id"], table_version=later.reader.table_version)
    later.load_state_dict(state)
    assert sorted(i for batch in [*head, *later] for i in batch["id"].tolist()) == LIVE
    with pytest.raises(ValueError, match=f"table_version={loader.reader.table_version},"):
        pinned.load_state_dict(state)


@pytest.mark.slow
def test_a_tensorflow_checkpoint_names_its_version(folder, tmp_path_factory):
    import tensorflow as tf

    from petastorm_repeat import make_parquet_dataset

    def iterator(**options):
        return iter(make_parquet_dataset(folder, 4, schema_fields=["id"], num_epochs=None, **options))

    first = iterator()
    head = next(first)
    path = tf.train.Checkpoint(it=first).write(str(tmp_path_factory.mktemp("saved") / "checkpoint"))
    DeltaTable(folder).delete("id > 10")
    latest, pinned = iterator(), iterator(table_version=1)
    for each in (latest, pinned):
        tf.train.Checkpoint(it=each).read(path)
    with pytest.raises(tf.errors.OpError, match="table_version=1,"):
        list(islice(latest, 10_000))  # The checkpoint holds the rows that were read ahead.
    ids = [i for batch in [head, *islice(pinned, 200)] for i in batch["id"].numpy()]
    assert sorted(ids[: 40 * len(LIVE)]) == sorted(40 * LIVE)
