"""Keeps the files of the split and the subset that a reader was asked for."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from petastorm_repeat._sources.layouts.found import Found
from petastorm_repeat._sources.layouts.hugging_face.card import Subset, read_subset
from petastorm_repeat._sources.layouts.hugging_face.splits import SPLIT_OF_WORD, NamedSplits, split_partition
from petastorm_repeat._sources.layouts.side_files import has_side_name
from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.fsspec_stores import relative_to

ALL = "all"


@dataclass(frozen=True)
class HubPart:
    split: str | None = None
    subset: str | None = None

    def __post_init__(self) -> None:
        for argument, name, example in (("split", self.split, "train"), ("subset", self.subset, "en")):
            if name is not None and not (isinstance(name, str) and name):
                raise ValueError(f"{argument} must be a name, such as {example!r}, but got {name!r}.")


class _NoSuchSplit(ValueError):
    def __init__(self, where: str, split: str, splits: Collection[str]):
        super().__init__(
            f"There is no split {split!r} in {where}, which has {sorted(splits)}. Choose one of those, or "
            f"{ALL!r}."
        )


def keep_part(store: Store, found: Sequence[Found], part: HubPart) -> None:
    """Each folder or glob is a dataset of its own, and so are the single files together."""
    files = [each for each in found if each.folder is None]
    datasets = [[each] for each in found if each.folder is not None] + ([files] if files else [])
    absences = []
    for dataset in datasets:
        try:
            _keep(store, dataset, part, is_alone=len(datasets) == 1)
        except _NoSuchSplit as error:
            absences.append(error)
            for each in dataset:
                each.data = []
    if len(absences) == len(datasets):
        raise ValueError(*absences[0].args)


def _keep(store: Store, dataset: Sequence[Found], part: HubPart, is_alone: bool) -> None:
    first = dataset[0]
    is_folder = first.folder is not None and not first.is_glob
    where = "the list of files" if first.folder is None else first.folder
    top = first.folder
    if top is None:
        top = posixpath.dirname(posixpath.commonprefix([file.path for each in dataset for file in each.data]))
    names = {file.path: relative_to(top, file.path) for each in dataset for file in each.data}
    visible = set(names.values())
    everything = {relative_to(where, each.path): each for each in first.entries if is_folder and each.is_file}
    subset = read_subset(store, everything, part.subset)
    if subset is not None and visible:
        chosen = _by_card(subset, visible, everything.keys() - visible, part.split)
        first.data = [everything[name] for name in sorted(chosen)]
        return
    if part.subset not in (None, "default"):
        raise ValueError(
            f"subset={part.subset!r} needs a folder whose README.md lists configs, but got {where}. Pass the "
            "folder that holds the card, or else the subset's own folder and no subset."
        )
    # Who names files, by a list or a glob, has chosen them.
    if visible and (is_folder or part.split is not None):
        chosen = _by_names(where, visible, part.split, is_alone and first.folder is not None)
        for each in dataset:
            each.data = [file for file in each.data if names[file.path] in chosen]


def _by_card(subset: Subset, visible: set[str], hidden: set[str], split: str | None) -> set[str]:
    if subset.patterns is None:
        inside = {name.removeprefix(subset.folder) for name in visible if name.startswith(subset.folder)}
        if not inside:
            raise _no_files(subset, f"the folder {subset.folder!r}")
        return {subset.folder + name for name in _by_names(subset.card, inside, split, is_alone=True)}
    splits = list(subset.patterns)
    if split is None and len(splits) > 1:
        raise _several_splits(subset.card, splits)
    if split is not None and split != ALL:
        if (name := _known(split, splits)) is None:
            raise _NoSuchSplit(subset.card, split, splits)
        splits = [name]
    chosen = set()
    for name in splits:
        files = subset.files_of(name, visible, hidden)
        if all(has_side_name(posixpath.basename(file)) for file in files):
            raise _no_files(subset, f"{subset.patterns[name][:3]} for the split {name!r}")
        chosen |= files
    return chosen


def _by_names(where: str, names: set[str], split: str | None, is_alone: bool) -> set[str]:
    if split == ALL:
        return names
    named = NamedSplits(names)
    if split is None:
        if splits := named.splits_read_together():
            raise _several_splits(where, splits)
        return names
    if (name := _known(split, named.files)) is not None:
        if intruder := named.intruder(name):
            raise ValueError(
                f"By the name of an outer folder, the split {split!r} of {where} would hold {intruder}, "
                "which looks like another split. Pass that folder itself, or a glob of the files you want."
            )
        return named.files[name]
    if chosen := named.of_unusual_name(split):
        return chosen
    if column := split_partition(names):
        raise ValueError(
            f"{where} is partitioned by {column!r}, which is a column and no split, but got split={split!r}. "
            f"Choose its rows with filters, such as [({column!r}, '=', {split!r})]."
        )
    if not named.files and not is_alone:
        raise ValueError(
            f"No name in {where} shows a split, so split={split!r} cannot choose among these locations. "
            "Pass only those that you want, and no split."
        )
    if not named.files and _known(split, ["train"]):
        return names
    raise _NoSuchSplit(where, split, named.files or ["train"])


def _known(split: str, splits: Collection[str]) -> str | None:
    return next((name for name in (split, SPLIT_OF_WORD.get(split)) if name in splits), None)


def _several_splits(where: str, splits: Collection[str]) -> ValueError:
    return ValueError(
        f"{where} has the splits {sorted(splits)}, but got no split. Choose one, as in "
        f"split={min(splits, key=lambda name: name != 'train')!r}. To read them all, pass split={ALL!r} or "
        "a glob such as 'folder/**/*.parquet'."
    )


def _no_files(subset: Subset, named: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"{subset.card} names {named}, but no Parquet file is there. Download the files, choose another "
        "subset, or pass a glob of the files that you have."
    )
