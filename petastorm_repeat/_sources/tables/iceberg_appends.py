"""A scan of the files that an Iceberg table's snapshots appended.

pyiceberg's own incremental scan passes over deletes and overwrites without a word.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pyiceberg.manifest import DataFile, ManifestContent, ManifestEntryStatus
from pyiceberg.table import DataScan, FileScanTask
from pyiceberg.table.snapshots import Operation, Snapshot, ancestors_of

from petastorm_repeat._sources.stores.file_bytes import in_words
from petastorm_repeat._sources.tables.appends import GONE, not_an_append
from petastorm_repeat.errors import DataReadError

_SINCE = "petastorm_repeat.since_version"
_COUNTS_OF_CHANGES = ("deleted-data-files", "deleted-records", "added-delete-files", "removed-delete-files")


class AppendedTask(FileScanTask):
    def __init__(self, file: DataFile, commit: int):
        super().__init__(file)
        self.commit = commit


class AppendsScan(DataScan):
    """Its start is among its options, since `update` keeps only what a DataScan is made of."""

    @classmethod
    def of(cls, scan: DataScan, since: int) -> AppendsScan:
        kept = ("table_metadata", "io", "row_filter", "selected_fields", "case_sensitive", "snapshot_id")
        return cls(**{name: getattr(scan, name) for name in kept}, options={_SINCE: str(since)})

    @property
    def since(self) -> int:
        return int(self.options[_SINCE])

    @property
    def table_in_words(self) -> str:
        return f"the Iceberg table {self.table_metadata.location}"

    def plan_files(self) -> list[FileScanTask]:
        """The files as they were added, whatever became of them."""
        tasks: list[FileScanTask] = []
        for snapshot in self._snapshots():
            try:
                tasks += [AppendedTask(file, snapshot.snapshot_id) for file in self._appended(snapshot)]
            except FileNotFoundError as error:
                raise DataReadError(
                    f"since_version={self.since} needs the manifests of commit {snapshot.snapshot_id} of "
                    f"{self.table_in_words}, but one is gone: {in_words(error)}. {GONE}"
                ) from error
        return tasks

    def _snapshots(self) -> list[Snapshot]:
        """Those after the start, oldest first. The start itself may have expired."""
        metadata, since = self.table_metadata, self.since
        line = list(ancestors_of(self.snapshot(), metadata))
        ids = [each.snapshot_id for each in line]
        if since in (reach := [*ids, *(each.parent_snapshot_id for each in line[-1:])]):
            return line[: reach.index(since)][::-1]
        if (start := metadata.snapshot_by_id(since)) is None:
            problem = "is unknown, or has expired"
        elif any(each.snapshot_id in ids[:1] for each in ancestors_of(start, metadata)):
            problem = "is later than the one that was opened"
        else:
            problem = (
                "is no ancestor of the one that was opened: it is on another branch or was rolled back, or "
                "the snapshots between them have expired"
            )
        raise ValueError(
            f"The snapshot since_version={since} of {self.table_in_words} {problem}. Pass the id of the "
            f"opened snapshot or of an ancestor, of which the latest are {ids[:3]}. Or leave it out to read "
            "the whole table."
        )

    def _appended(self, snapshot: Snapshot) -> Iterator[DataFile]:
        """Some writers call a MERGE that only inserts an overwrite, so what a snapshot did counts."""
        summary: Any = snapshot.summary
        number, operation = snapshot.snapshot_id, None if summary is None else summary.operation
        if operation == Operation.REPLACE:
            return
        refusal = not_an_append(
            self.table_in_words,
            self.since,
            number,
            operation and operation.value,
            snapshot.parent_snapshot_id,
        )
        is_append = operation == Operation.APPEND
        if not is_append and not _counts_no_change(summary):
            raise refusal
        for manifest in snapshot.manifests(self.io):
            if manifest.added_snapshot_id not in (number, None):
                continue
            for entry in manifest.fetch_manifest_entry(self.io, discard_deleted=False):
                if entry.status == ManifestEntryStatus.DELETED and not is_append:
                    raise refusal
                if entry.status == ManifestEntryStatus.ADDED and entry.snapshot_id == number:
                    if manifest.content == ManifestContent.DELETES:
                        raise refusal
                    yield entry.data_file


def _counts_no_change(summary: Any) -> bool:
    """A summary's counts are optional, so one without any shows nothing."""
    counts = {} if summary is None else summary.additional_properties
    return "total-records" in counts and all(counts.get(name, "0") == "0" for name in _COUNTS_OF_CHANGES)
