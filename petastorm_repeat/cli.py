"""The `petastorm-repeat` command. Exit status: 0 exact, 1 not exact, 2 bad usage or input."""

from __future__ import annotations

import argparse
import datetime
import importlib
import json
import re
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from petastorm_repeat import __version__
from petastorm_repeat._sources.tables import open_dataset
from petastorm_repeat._validation.reports.advice import REMEDY
from petastorm_repeat._validation.reports.inspection import describe_dataset
from petastorm_repeat.reader import Reader, make_batch_reader, make_reader
from petastorm_repeat.unischema import match_unischema_fields
from petastorm_repeat.validation import EpochReport, EpochValidator

__all__ = ["main"]

_ROW_ID = "__row__"
_SECONDS_BETWEEN_LINES = 10


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `petastorm-repeat` command.

    Args:
        argv: Its arguments, without the program's name; by default the process's own.

    Returns:
        The exit status: 0 for success, 1 if the epochs are not exact, 2 for bad input, and 130 after Ctrl-C.

    Raises:
        SystemExit: The arguments cannot be parsed, or ask for `--help` or `--version`.
    """
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            return arguments.run(arguments)
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # Left to Python, the status would be 1, which says "not exact".
        _tell(f"petastorm-repeat: error: {error or type(error).__name__}")
        if arguments.json:
            print(json.dumps({"error": str(error)}))
        return 2


def _as_text(text: str) -> str:
    """Names come from files, and a terminal would obey the control characters in them."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _tell(message: str) -> None:
    print(*map(_as_text, message.split("\n")), sep="\n", file=sys.stderr)


def _inspect(arguments: argparse.Namespace) -> int:
    options = {name: getattr(arguments, name) for name in _OPENING_OPTIONS}
    facts = describe_dataset(open_dataset(arguments.url, **options))
    if arguments.json:
        print(json.dumps(facts, indent=2))
        return 0
    sizes = Table("", "min", "median", "max", "skew", box=box.MARKDOWN)
    for name in ("rows_per_file", "rows_per_row_group", "bytes_per_row_group"):
        sizes.add_row(name.replace("_", " "), *(f"{value:,}" for value in facts[name].values()))
    is_petastorm = facts["petastorm_schema"] is not None
    columns = Table("column", "type", "nulls", *["Petastorm field"] * is_petastorm, box=box.MARKDOWN)
    for column in facts["columns"]:
        kind = column["type"] + " (partition)" * column["partition"]
        cells = column["name"], kind, f"{column['nulls']:,}", *[column["field"] or ""] * is_petastorm
        columns.add_row(*map(_as_text, cells))
    for each in (*sizes.columns, *columns.columns):
        each.overflow = "fold"
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)
    console.print(
        "{rows:,} rows, {files:,} files, {row_groups:,} row groups, {bytes:,} bytes".format(**facts)
    )
    console.print(sizes, columns)
    if ordered := [_as_text(column["name"]) for column in facts["columns"] if column["sorted"]]:
        print(
            f"Stored sorted by: {', '.join(ordered)}. If the label depends on that, each batch holds few "
            f"labels, and the model forgets the others. `audit --label` measures that. {REMEDY}"
        )
    return 0


def _audit(arguments: argparse.Namespace) -> int:
    is_whole = arguments.cur_shard is None and arguments.shard_count is not None
    shards = range(arguments.shard_count) if is_whole else [arguments.cur_shard]
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        reports = [_audit_shard(arguments, shard, progress) for shard in shards]
    return _show(EpochReport.merge(reports) if is_whole else reports[0], arguments)


class _Meter:
    """One shard's progress: a bar on a terminal, and otherwise a line now and then, as a log file wants."""

    def __init__(self, progress: Progress, name: str):
        self._progress, self._name, self._rows, self._told_at = progress, name, 0, time.monotonic()
        self._task = progress.add_task(f"{name}: reading the stored keys", total=None)

    def advance(self, rows: int, total: int | None) -> None:
        self._rows += rows
        self._progress.update(self._task, description=self._name, completed=self._rows, total=total)
        if self._progress.disable and time.monotonic() - self._told_at >= _SECONDS_BETWEEN_LINES:
            self._told_at = time.monotonic()
            print(f"{self._name}: {self._rows:,}{f' of {total:,}' if total else ''} rows", file=sys.stderr)

    def close(self) -> None:
        self._progress.remove_task(self._task)


def _audit_shard(arguments: argparse.Namespace, shard: int | None, progress: Progress) -> EpochReport:
    key = arguments.key or [_ROW_ID]
    others = [*(arguments.columns or []), *([re.escape(arguments.label)] if arguments.label else [])]
    options = {
        "schema_fields": [*map(re.escape, key), *others],
        "row_id_field": None if arguments.key else _ROW_ID,
        "cur_shard": shard,
        **_reader_options(arguments),
    }
    with (make_reader if arguments.rows else make_batch_reader)(arguments.url, **options) as reader:
        arguments.table_version = reader.table_version  # Later shards must read the same.
        _check_columns(reader, others)
        meter = _Meter(progress, "audit" if shard is None else f"shard {shard}")
        validator = EpochValidator(key, reader, label=arguments.label, keep=arguments.keep)
        total = reader.num_rows and reader.num_rows * arguments.epochs
        for epoch in range(arguments.epochs):
            reader.set_epoch(epoch)
            for element in validator.watch(reader.epoch(epoch)):
                meter.advance(1 if arguments.rows else len(element[0]), total)
        meter.close()
    return validator.report()


def _profile(arguments: argparse.Namespace) -> int:
    importlib.import_module("pandas")  # Or pyarrow would, and that would count as a step's time.
    options = _reader_options(arguments)
    options |= {name: value for name in _PROFILE_OPTIONS if (value := getattr(arguments, name))}
    with (make_reader if arguments.rows else make_batch_reader)(
        arguments.url, schema_fields=arguments.columns, **options
    ) as reader:
        _check_columns(reader, arguments.columns or [])
        end = time.monotonic() + arguments.seconds
        for _ in reader:
            if time.monotonic() >= end:
                break
        stats = reader.stats()
    speed = (
        f"That is {stats.rows and stats.rows / stats.seconds:,.0f} rows a second, with nothing done to them."
    )
    print(json.dumps(stats.to_dict(), indent=2) if arguments.json else f"{stats}\n{speed}")
    return 0


def _reader_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {
        name: value for name in _READER_OPTIONS if (value := getattr(arguments, name, None)) is not None
    }
    if arguments.rows and arguments.batch_size is not None:
        raise ValueError("--batch-size is an option of the batch reader. Leave out either it or --rows.")
    if "virtual_shards" in options:  # Its shards must agree on the order.
        options.setdefault("seed", 0)
    return options if arguments.rows else options | {"decode_codecs": True}


def _check_columns(reader: Reader, patterns: Sequence[str]) -> None:
    if unknown := [pattern for pattern in patterns if not match_unischema_fields(reader.schema, [pattern])]:
        raise ValueError(
            f"No column matches {unknown}. `inspect` lists the columns. For several, repeat --columns."
        )


def _report(arguments: argparse.Namespace) -> int:
    files = arguments.files
    return _show(EpochReport.load(files[0]) if len(files) == 1 else EpochReport.merge(files), arguments)


def _show(report: EpochReport, arguments: argparse.Namespace) -> int:
    if arguments.save:
        report.save(arguments.save)
    if arguments.html:
        report.to_html(arguments.html)
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    return 0 if report.ok else 1


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, but got {text!r}")
    return int(text)


def _version(text: str) -> int | datetime.datetime:
    try:
        return int(text) if text.removeprefix("-").isdecimal() else datetime.datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be an integer or an ISO time, but got {text!r}") from None


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"must be JSON, but got {text!r}: {error}") from error


_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_READER_OPTIONS: dict[str, dict[str, Any]] = {
    "seed": {"type": int},
    "shuffle_row_groups": _SWITCH,
    "shuffle_rows": _SWITCH,
    "shuffle_buffer_size": {"type": int},
    "shuffle_row_drop_partitions": {"type": int},
    "virtual_shards": {"type": _positive},
    "batch_size": {"type": _positive},
    "drop_final_batch": _SWITCH,
    "shard_count": {
        "type": _positive,
        "help": "without --cur-shard, run every shard and merge their reports",
    },
    "shard_remainder": {"choices": ("keep", "drop", "pad")},
    "reshard_each_epoch": _SWITCH,
    "reader_pool_type": {"choices": ("thread", "process", "dummy")},
    "workers_count": {"type": _positive},
    "filters": {"type": _json, "help": 'JSON, such as [["year", ">=", 2020]]'},
    "storage_options": {"type": _json, "help": "JSON, for the file system"},
    "table_version": {"type": _version, "help": "a Delta version, an Iceberg snapshot id, or an ISO time"},
    "since_version": {"type": int, "help": "only the rows appended after this version or snapshot id"},
    "split": {"help": "one split of a folder in Hugging Face's layout, or all"},
    "subset": {"help": "one configuration of such a folder"},
}
_PROFILE_OPTIONS: dict[str, dict[str, Any]] = {
    "ragged_fields": {
        "action": "append",
        "help": "a column whose lists differ in length; repeat for several",
    },
    "decode_images": {"type": _json, "help": 'JSON, such as {"image": [224, 224]}'},
    "max_image_pixels": {"type": int, "help": "the most pixels that an image may have"},
}
_OPENING_OPTIONS = ("storage_options", "table_version", "since_version", "split", "subset")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="petastorm-repeat", description=__doc__)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="{inspect,audit,profile,report}")

    def command(run: Any, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(run.__name__.lstrip("_"), help=summary, description=summary)
        added.add_argument("--json", action="store_true", help="print JSON in place of tables")
        added.set_defaults(run=run)
        return added

    inspect = command(_inspect, "show a dataset's schema, files, row groups, skew, nulls and sorting")
    inspect.add_argument("url")
    for name in _OPENING_OPTIONS:
        inspect.add_argument(f"--{name.replace('_', '-')}", **_READER_OPTIONS[name])

    audit = command(_audit, "read some epochs, and check that each delivers every row once")
    audit.add_argument("url")
    audit.add_argument(
        "--key", action="append", help="a key column; repeat it for several (default: row number)"
    )
    audit.add_argument("--label", help="a column whose mixing within batches is measured")
    audit.add_argument(
        "--keep", choices=("samples", "digest"), default="samples", help="a digest needs little memory"
    )
    audit.add_argument("--epochs", type=_positive, default=2, help="default: 2")
    audit.add_argument(
        "--columns", action="append", help="also read and decode the columns with this pattern"
    )
    audit.add_argument("--rows", action="store_true", help="use make_reader, not make_batch_reader")
    options = audit.add_argument_group("reader options", "as make_batch_reader takes them")
    options.add_argument("--cur-shard", type=int)
    for name, settings in _READER_OPTIONS.items():
        options.add_argument(f"--{name.replace('_', '-')}", **settings)

    profile = command(_profile, "read as fast as possible, and show where the time goes")
    profile.add_argument("url")
    profile.add_argument("--seconds", type=_positive, default=10, help="stop after this long; default: 10")
    profile.add_argument(
        "--columns", action="append", help="a pattern of columns to read; repeat for several; default: all"
    )
    profile.add_argument("--rows", action="store_true", help="use make_reader, not make_batch_reader")
    options = profile.add_argument_group("reader options", "as make_batch_reader takes them")
    for name, settings in (_READER_OPTIONS | _PROFILE_OPTIONS).items():
        if "shard_" not in name:
            options.add_argument(f"--{name.replace('_', '-')}", **settings)

    report = command(_report, "show a saved report, or merge several")
    report.add_argument("files", nargs="+", metavar="FILE")
    for each in (audit, report):
        each.add_argument("--save", metavar="FILE", help="write the report as Parquet")
        each.add_argument("--html", metavar="FILE", help="write the report as a page with plots")
    return parser


if __name__ == "__main__":
    sys.exit(main())
