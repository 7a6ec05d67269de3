"""A catalog in a folder, commits that pyiceberg cannot make, and the public tables."""

import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestWriterV2,
    write_manifest_list,
)
from pyiceberg.table import StaticTable
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate


def new_table(folder, schema, warehouse=None, **properties):
    Path(folder).mkdir(exist_ok=True)
    warehouse = warehouse or f"file://{folder}"
    catalog = SqlCatalog("test", uri=f"sqlite:///{folder}/catalog.db", warehouse=warehouse, **properties)
    catalog.create_namespace("space")
    return catalog.create_table("space.table", schema)


class _DeletesWriter(ManifestWriterV2):
    def content(self):
        return ManifestContent.DELETES

    @property
    def _meta(self):
        return {**super()._meta, "content": "deletes"}


def delete_positions(table, choose):
    """`choose(file)` gives the positions to delete in a data file. Each gets a delete file of its own."""
    parent, metadata = table.current_snapshot(), table.metadata
    number, sequence = metadata.new_snapshot_id(), metadata.next_sequence_number()
    manifests = parent.manifests(table.io)

    def output(suffix):
        return table.io.new_output(f"{table.location()}/metadata/{uuid.uuid4()}.{suffix}")

    for file in (task.file for task in table.scan().plan_files()):
        if not (positions := sorted(choose(file))):
            continue
        deletes = output("parquet")
        with deletes.create() as stream:
            pq.write_table(
                pa.table({"file_path": [file.file_path] * len(positions), "pos": positions}), stream
            )
        described = DataFile.from_args(
            content=DataFileContent.POSITION_DELETES,
            file_path=deletes.location,
            file_format=FileFormat.PARQUET,
            partition=file.partition,
            record_count=len(positions),
            file_size_in_bytes=len(deletes),
        )
        spec = table.specs()[file.spec_id]
        with _DeletesWriter(spec, table.schema(), output("avro"), number, "null") as writer:
            status = ManifestEntryStatus.ADDED
            writer.add(ManifestEntry.from_args(status=status, snapshot_id=number, data_file=described))
        manifests.append(writer.to_manifest_file())
    listed = output("avro")
    with write_manifest_list(2, listed, number, parent.snapshot_id, sequence, "null") as writer:
        writer.add_manifests(manifests)
    totals = parent.summary.additional_properties | {"total-delete-files": "1"}
    snapshot = Snapshot(
        snapshot_id=number,
        parent_snapshot_id=parent.snapshot_id,
        sequence_number=sequence,
        manifest_list=listed.location,
        summary=Summary(Operation.DELETE, **totals),
        schema_id=metadata.current_schema_id,
    )
    head = SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=number)
    table.catalog.commit_table(table, (), (AddSnapshotUpdate(snapshot=snapshot), head))
    table.refresh()


class MovedFiles(PyArrowFileIO):
    """Finds every file in a local folder, so that no connection is tried."""

    def new_input(self, location):
        folder = Path(self.properties["folder"])
        return super().new_input(f"{folder}/{location.partition(f'/{folder.name}/')[2]}")


def moved_table(folder, metadata_file):
    properties = {"py-io-impl": f"{__name__}.MovedFiles", "folder": str(folder)}
    return StaticTable.from_metadata(f"{folder}/metadata/{metadata_file}", properties)
