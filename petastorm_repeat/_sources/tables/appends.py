"""The files that a Delta table's commits appended, and the refusals that Iceberg shares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.file_bytes import unreachable
from petastorm_repeat._sources.tables.delta_log import Action, Add, Log, TableState, parsing
from petastorm_repeat.errors import DataReadError

GONE = (
    "Pass a later since_version, or leave it out to read the whole table. Have the table keep its history "
    "for longer than the time between two runs."
)


def appended_to_delta(
    log: Log, url: str, since: int, version: int
) -> tuple[dict[tuple[Any, ...], Add], dict[str, int]]:
    """The files as they were added, whatever became of them, and by its URI the commit that added each."""
    if since > version:
        raise ValueError(
            f"since_version={since} is later than version {version} of the Delta table {url}, which is the "
            f"one that was opened. Pass at most {version}, or open a later table_version."
        )
    numbers = range(since + 1, version + 1)
    if (missing := log.first_missing(numbers)) is not None:
        raise DataReadError(
            f"since_version={since} needs commit {missing} of the Delta table {url}, which has expired from "
            f"its log. {GONE}"
        )
    appended, commits = TableState(), dict[str, int]()
    for number, (file, actions) in zip(numbers, log.commits(numbers), strict=True):
        with parsing(file):
            info = next(filter(None, (each.get("commitInfo") for each in actions)), None)
            operation = info.get("operation") if isinstance(info, dict) else None  # It may be any JSON.
            adds = [each for each in actions if _changes_data(each.get("add"))]
            uris = [each["add"]["path"] for each in adds]
            removes = any(_changes_data(each.get("remove")) for each in actions)
            appended.apply(adds)
        # A restore may only add files, but their rows are not new.
        if removes or (adds and operation == "RESTORE") or any(uri in commits for uri in uris):
            raise not_an_append(f"the Delta table {url}", since, number, operation, number - 1)
        commits |= dict.fromkeys(uris, number)
    return appended.files, commits


def not_an_append(table: str, since: int, commit: int, operation: Any, before: int | None) -> ValueError:
    return ValueError(
        f"since_version={since} reads appended rows, but commit {commit} of {table} "
        f"({operation or 'an unnamed operation'}) changed or removed rows. Leave since_version out to read "
        f"the whole table. Or read the new rows before that commit with table_version={before}, and those "
        f"after it with since_version={commit}. An overwrite may go on in the next commit, which then "
        "appends the old rows again."
    )


def check_not_vacuumed(store: Store, table: str, since: int, commits: Mapping[str, int]) -> None:
    """`commits` is by a file's path. A compacted file holds old rows too, so it cannot stand in for one."""
    try:
        store.forget_listings()
        found = store.infos(list(commits))
    except DataReadError:
        raise
    except Exception as error:  # Each client has errors of its own.
        raise unreachable(table, error) from error
    for (path, commit), info in zip(commits.items(), found, strict=True):
        if not info.is_file:
            raise DataReadError(
                f"since_version={since} needs {path}, which commit {commit} appended to {table}, but it is "
                f"gone. VACUUM, or expiring snapshots, removes files that were compacted. {GONE}"
            )


def _changes_data(file: Action | None) -> bool:
    return file is not None and file.get("dataChange") is not False
