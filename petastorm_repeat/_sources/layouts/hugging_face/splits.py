"""The splits that the names of files and folders show, where no card lists them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache

from petastorm_repeat._sources.layouts.side_files import has_side_name

SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9]+")
_MAY_TELL = re.compile("train|val|dev|test|-of-")  # It spares plain folders of many files the rest.
_SHARD = re.compile(r"(.+)-[0-9]{5}-of-[0-9]{5}.*\..*")


class NamedSplits:
    """The Hub tries three kinds of names in turn, and the first kind that any file has decides alone.

    Attributes:
        files: The relative paths of each split. It is empty if no name shows one.
    """

    def __init__(self, names: Collection[str]):
        self._names = names
        self._telling = [
            n for n in filter(_MAY_TELL.search, names) if not has_side_name(posixpath.basename(n))
        ]
        self._kind = next((kind for kind in _KINDS if any(map(kind, self._telling))), _in_file)
        self.files: dict[str, set[str]] = {split: set() for split in _shown(self._kind, self._telling)}
        for name in names if self.files else ():
            for split in self._kind(name).intersection(self.files):
                self.files[split].add(name)

    def splits_read_together(self) -> list[str]:
        """The splits of all the files, if there are several. Those that the Hub would pass over count."""
        kinds = {frozenset(self._kind(name) or _otherwise(name)) for name in self._telling} - {frozenset()}
        if len(kinds) > 1 and self.files:
            return sorted(frozenset().union(*kinds))
        return self._overruled_files()

    def of_unusual_name(self, split: str) -> set[str]:
        """The shards, the folder or the file of just that name, which the Hub's rules would not find."""
        names = (name for name in self._names if split not in SPLIT_OF_WORD or not self._kind(name))
        return {
            n for n in names if split in (*posixpath.splitext(n)[0].split("/"), *_otherwise(n), *_shard(n))
        }

    def intruder(self, split: str) -> str | None:
        """A file that is in the split only for the name of an outer folder, and is plainly of another."""
        if self._kind is not _in_folders:
            return None
        by_file_name = bool(self._overruled_files())
        for name in sorted(self.files[split].intersection(self._telling)):
            levels = [*map(_in_folder, name.split("/")[:-1]), *([_in_file(name)] if by_file_name else [])]
            if split not in next(filter(None, reversed(levels))):
                return name
        return None

    def _overruled_files(self) -> list[str]:
        """The splits in the files' names, if they differ and the folders tell nothing apart."""
        if self._kind is not _in_folders or len(self.files) > 1:
            return []
        kinds = {frozenset(_in_file(name)) for name in self._telling} - {frozenset()}
        return sorted(frozenset().union(*kinds)) if len(kinds) > 1 else []


def split_partition(names: Iterable[str]) -> str | None:
    """A partition column whose values are splits."""
    for folder in sorted({folder for name in names for folder in name.split("/")[:-1] if "=" in folder}):
        column, _, value = folder.partition("=")
        if column.lower() == "split" or _in_words(_BETWEEN_WORDS.split(f"{column} {value}".lower())):
            return column
    return None


def _shown(kind: Callable[[str], frozenset[str]], names: Iterable[str]) -> list[str]:
    return sorted(frozenset().union(*set(map(kind, names))))


def _in_data_shard(name: str) -> frozenset[str]:
    return _shard(name) if name.rpartition("/")[0] == "data" else frozenset()


def _in_folders(name: str) -> frozenset[str]:
    return frozenset().union(*map(_in_folder, name.split("/")[:-1]))


def _in_file(name: str) -> frozenset[str]:
    return _in_words(_BETWEEN_WORDS.split(name.rpartition("/")[2])[:-1])


_KINDS = (_in_data_shard, _in_folders, _in_file)


def _otherwise(name: str) -> frozenset[str]:
    return _in_folders(name) or _in_file(name) or _shard(name)


def _shard(name: str) -> frozenset[str]:
    match = _SHARD.fullmatch(name.rpartition("/")[2])
    return frozenset(match.groups() if match else ())


@lru_cache(maxsize=256)
def _in_folder(folder: str) -> frozenset[str]:
    # A partition's column tells its rows apart already.
    return frozenset() if "=" in folder else _in_words(_BETWEEN_WORDS.split(folder))


def _in_words(words: Iterable[str]) -> frozenset[str]:
    return frozenset(SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD)
