"""Hugging Face's layout: splits in the names of files and folders, and class names in footers."""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from petastorm_repeat._checks import warn_caller

_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/]+")
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")
_NOTE = b"huggingface"


class HubPart(NamedTuple):
    """What a reader was asked for."""

    split: str | None = None
    subset: str | None = None


def files_of_split(names: Sequence[str], split: str) -> set[str]:
    """Those of these relative paths that belong to the split."""
    if not isinstance(split, str) or not split:
        raise ValueError(f"split must be a name, such as 'train', but got {split!r}.")
    splits = {name: _split_of(name) for name in names}
    wanted = split if split in splits.values() else _SPLIT_OF_WORD.get(split, split)
    chosen = {name for name in names if splits[name] == wanted}
    # A split of an unusual name has a folder or a file of just that name.
    chosen = chosen or {name for name in names if split in posixpath.splitext(name)[0].split("/")}
    if not chosen:
        raise ValueError(
            f"There is no split {split!r}; the names of the files and folders show "
            f"{sorted(set(filter(None, splits.values())))}. Choose one of those, or leave split out."
        )
    subsets = {name.partition("/")[0] for name in chosen if "/" in name}
    if len(subsets := {name for name in subsets if "=" not in name and not _split_in(name)}) > 1:
        warn_caller(
            f"The split {split!r} is read from all of the folders {sorted(subsets)[:5]}, which may be "
            "different subsets. Pass the folder of the one that you want, or a list of those."
        )
    return chosen


def warn_of_splits(folder: str, names: Iterable[str]) -> None:
    splits = sorted(set(filter(None, map(_split_of, names))))
    if len(splits) > 1 and any(map(_split_in, splits)):
        warn_caller(
            f"{folder} holds the splits {splits}, which are all read as one. Choose one with split=. To read "
            "all without this warning, pass a glob such as 'folder/**/*.parquet'."
        )


def class_names(footers: Iterable[pq.FileMetaData], columns: Collection[str]) -> dict[str, list[str]]:
    """Of those columns that hold class labels, or lists of them. Other writers' data costs one look."""
    notes = takewhile(bool, ((footer.metadata or {}).get(_NOTE) for footer in footers))
    found: dict[str, set[tuple[str, ...]]] = {}
    for note in dict.fromkeys(notes):
        for column, names in _labels_in(note):
            if column in columns:
                found.setdefault(column, set()).add(names)
    if unsure := [column for column, kinds in found.items() if len(kinds) > 1]:
        warn_caller(
            f"The files have different class names for {unsure}, so one number stands for several classes. "
            "Read one subset at a time."
        )
    return {column: list(kinds.pop()) for column, kinds in found.items() if column not in unsure}


def _split_of(name: str) -> str | None:
    *folders, file = name.split("/")
    # A partition's column tells its rows apart already.
    of_folder = _split_in("/".join(folder for folder in reversed(folders) if "=" not in folder))
    if (shard := _SHARD.match(file)) and (_split_in(shard[1]) or not of_folder):
        return shard[1]
    return _split_in(file) or of_folder


def _split_in(text: str) -> str | None:
    return next(filter(None, map(_SPLIT_OF_WORD.get, _BETWEEN_WORDS.split(text))), None)


def _labels_in(note: Any) -> Iterator[tuple[str, tuple[str, ...]]]:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        for column, feature in json.loads(note)["info"]["features"].items():
            while isinstance(feature, list) or ("feature" in feature and "_type" in feature):
                feature = feature[0] if isinstance(feature, list) else feature["feature"]
            if feature.get("_type") == "ClassLabel":
                yield column, tuple(map(str, feature["names"]))
