"""Random histories of a table. Every version must have the rows that the table's library reads there."""

import itertools
import random
from urllib.parse import unquote

import pyarrow as pa
import pytest
from deltalake import DeltaTable, QueryBuilder, WriterProperties, write_deltalake
from pyiceberg.types import LongType

from tests.support import delta, iceberg
from tests.support.tables import in_any_order, through_shards_and_a_resume

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Delete operation did not match")]
SCHEMA = pa.schema({"id": pa.int64(), "part": pa.int64(), "a": pa.int64()})
STEPS = ["append", "delete", "delete_in_place", "update", "compact", "add_column", "rename", "drop_column"]


class History:
    def __init__(self, seed):
        self.random, self.ids, self.numbers = random.Random(seed), itertools.count(), itertools.count(100)

    def run(self):
        steps = STEPS + self.random.choices(STEPS[:4], k=4)
        for step in ["append", *self.random.sample(steps, len(steps)), "delete_in_place", "append"]:
            getattr(self, step)()

    def new_rows(self, names):
        ids = list(itertools.islice(self.ids, self.random.randint(12, 30)))
        columns = {name: self.random.choices([None, 0, 1, 2], k=len(ids)) for name in names}
        return pa.table(columns | {"id": ids}, pa.schema(dict.fromkeys(names, pa.int64())))

    def some_rows(self):
        first = self.random.randrange(next(self.ids))
        return f"id >= {first} and id < {first + 6}"

    def some_positions(self, rows):
        return self.random.sample(range(rows), self.random.choice([0, 1, 1, rows // 2, rows // 2, rows]))


class Delta(History):
    def __init__(self, seed, folder):
        super().__init__(seed)
        self.location, self.mode, self.deleted = folder, ["none", "name", "id"][seed % 3], {}
        if self.mode != "none" and not delta.writes_mapped_columns():
            pytest.skip("this deltalake cannot write the table")
        settings = delta.VECTORS | {"delta.columnMapping.mode": self.mode, "delta.checkpointInterval": "4"}
        DeltaTable.create(folder, SCHEMA, partition_by=["part"][: seed % 2], configuration=settings)

    def write(self, rows, mode, **options):
        small_groups = WriterProperties(max_row_group_size=4)
        write_deltalake(self.location, rows, mode=mode, writer_properties=small_groups, **options)

    def names(self):
        return [field.name for field in DeltaTable(self.location).schema().fields]

    def append(self):
        self.write(self.new_rows(self.names()), "append")

    def delete(self):
        DeltaTable(self.location).delete(self.some_rows())

    def delete_in_place(self):
        def choose(add):
            positions = self.deleted.setdefault(unquote(add["path"]), set())
            positions.update(self.some_positions(delta.rows_in(add)))
            return positions

        delta.delete_by_vectors(self.location, choose)

    def update(self):
        DeltaTable(self.location).update({self.names()[-1]: "7"}, predicate=self.some_rows())

    def compact(self):
        if self.mode == "none":
            DeltaTable(self.location).optimize.compact()
        else:  # deltalake cannot compact mapped columns.
            self.write(self.rows_at(None), "overwrite")

    def add_column(self):
        number = next(self.numbers)
        name = f"c{number}" if "a" in self.names() or self.mode == "none" else "a"
        field = delta.mapped_field(name, "long", number) | ({"metadata": {}} if self.mode == "none" else {})
        delta.change_fields(self.location, lambda fields: fields.append(field))

    def rename(self):
        if self.mode != "none" and len(self.names()) > 2:
            delta.change_fields(self.location, lambda fields: fields[2].update(name=f"r{next(self.numbers)}"))

    def drop_column(self):
        if self.mode != "none" and len(self.names()) > 2:
            delta.change_fields(self.location, lambda fields: fields.pop(2))

    def versions(self):
        return range(DeltaTable(self.location).version() + 1)

    def rows_at(self, version):
        query = QueryBuilder().register("t", DeltaTable(self.location, version))
        return pa.table(query.execute("select * from t").read_all())


class Iceberg(History):
    def __init__(self, seed, folder):
        super().__init__(seed)
        self.location = self.table = iceberg.new_table(folder, SCHEMA)
        self.table.transaction().set_properties({"write.parquet.row-group-limit": "4"}).commit_transaction()

    def names(self):
        return self.table.schema().column_names

    def append(self):
        if self.random.random() < 0.5:
            with self.table.update_spec() as spec:
                (spec.remove_field if self.table.spec().fields else spec.add_identity)("part")
        self.table.append(self.new_rows(self.names()))

    def delete(self):
        self.table.delete(self.some_rows())

    def delete_in_place(self):
        iceberg.delete_positions(self.table, lambda file: self.some_positions(file.record_count))

    def update(self):
        rows = self.table.scan(test := self.some_rows()).to_arrow()
        self.table.overwrite(rows.set_column(1, "part", pa.repeat(7, len(rows))), test)

    def compact(self):
        self.table.overwrite(self.rows_at(None))

    def add_column(self):
        name = f"c{next(self.numbers)}" if "a" in self.names() else "a"
        default = self.random.choice([None, 5])
        self.table.update_schema().add_column(name, LongType(), default_value=default).commit()

    def rename(self):
        for name in self.names()[2:3]:
            self.table.update_schema().rename_column(name, f"r{next(self.numbers)}").commit()

    def drop_column(self):
        for name in self.names()[2:3]:
            self.table.update_schema().delete_column(name).commit()

    def versions(self):
        return [snapshot.snapshot_id for snapshot in self.table.snapshots()]

    def rows_at(self, version):
        return self.table.scan(snapshot_id=version).to_arrow()


@pytest.mark.parametrize(
    ("kind", "seed"), [*((Delta, n) for n in range(3)), *((Iceberg, n) for n in range(2))]
)
def test_every_version_has_the_librarys_rows_through_shards_and_a_resume(tmp_path, kind, seed):
    history, draw = kind(seed, tmp_path), random.Random(seed)
    history.run()
    assert len(history.versions()) > 7
    for version in history.versions():
        shards, stop = draw.randint(1, 2), draw.randrange(10)
        options = {"table_version": version, "virtual_shards": draw.choice([None, 6])}
        if options["virtual_shards"]:
            stop = min(stop, len(history.rows_at(version)) // 6)  # All workers must stand at one step.
        rows = through_shards_and_a_resume(history.location, shards, stop, **options)
        plain = [{name: None if cell is None else int(cell) for name, cell in row.items()} for row in rows]
        assert in_any_order(plain) == in_any_order(history.rows_at(version)), f"version {version}"
