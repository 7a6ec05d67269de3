"""A dataset card: the YAML at the top of README.md, whose `configs` name the files of each subset."""

from __future__ import annotations

import posixpath
import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow.fs as pafs
from fsspec.utils import glob_translate

from petastorm_repeat._sources.stores.access import Store

CARD_NAMES = ("README.md", ".huggingface.yaml")  # The keys of the second win.
MOST_CARD_BYTES = 8 << 20
_HEADER = re.compile(r"\s*---[ \t]*\n(.*?)(\n---[ \t]*(?:\n|\Z)|\Z)", re.DOTALL)
_CONFIGS = re.compile(r"""\bconfigs["']?[ \t]*:""")
_WILDCARD = re.compile(r"[*?\[]")
_TRUE = ("true", "yes", "on", "1")


@dataclass(frozen=True)
class Subset:
    card: str
    folder: str  # its `data_dir`, empty or with a slash at the end
    patterns: Mapping[str, list[str]] | None  # by split; None if the files' names must tell

    def files_of(self, split: str, visible: Collection[str], hidden: Collection[str]) -> set[str]:
        """A hidden file counts only for a pattern that spells out the start of each hidden name."""
        assert self.patterns is not None
        chosen = set()
        for given in self.patterns[split]:
            pattern = _inside(self.card, posixpath.join(self.folder, given))
            if not _WILDCARD.search(pattern):
                if pattern not in visible and pattern not in hidden:
                    raise FileNotFoundError(
                        f"{self.card} lists {pattern!r} in the split {split!r}, but there is no such file. "
                        "Download it, or pass a glob of the files that you have."
                    )
                chosen.add(pattern)
                continue
            try:
                matches = re.compile(glob_translate(pattern)).match
            except ValueError as error:
                raise _unfit(self.card, f"its path {given!r} is no pattern ({error})") from None
            asked = (name for name in hidden if _hidden_parts(name) == _hidden_parts(pattern) > 0)
            chosen.update(filter(matches, visible), filter(matches, asked))
        return chosen


def read_subset(store: Store, files: Mapping[str, pafs.FileInfo], wanted: str | None) -> Subset | None:
    """The subset of that name, or the default one. None if the folder has no card with `configs`."""
    card: dict[str, Any] = {}
    path = ""
    for file in (files[name] for name in CARD_NAMES if name in files):
        if found := _parse(store, file):
            card, path = card | found, file.path
    if not (listed := card.get("configs")):
        return None
    if not _is_list_of(dict, listed) or not all(isinstance(each.get("config_name"), str) for each in listed):
        raise _unfit(path, f"each of its configs needs a config_name, but it has {reprlib.repr(listed)}")
    configs = {each["config_name"]: each for each in listed}
    name = _default(path, configs, card.get("dataset_info")) if wanted is None else wanted
    if name not in configs:
        problem = "names no default subset" if wanted is None else f"has no subset {wanted!r}"
        raise ValueError(f"{path} {problem}. Pass one of {list(configs)} as subset.")
    config = configs[name]
    if config.get("filters"):
        raise ValueError(
            f"{path} chooses the rows of the subset {name!r} with filters of its own, which are not applied. "
            "Pass a glob of the subset's files, and give the reader those filters."
        )
    folder = config.get("data_dir") or "."
    if not isinstance(folder, str):
        raise _unfit(path, f"the data_dir of {name!r} must be a path, but is {reprlib.repr(folder)}")
    folder = _inside(path, folder)
    return Subset(path, "" if folder == "." else f"{folder}/", _patterns(path, config.get("data_files")))


def _parse(store: Store, file: pafs.FileInfo) -> dict[str, Any]:
    """Any other README is none of our business, whatever it holds."""
    data = store.read(file.path, 0, min(file.size, MOST_CARD_BYTES)).to_pybytes() if file.size else b""
    text = re.sub(r"\r\n?", "\n", data.decode("utf-8-sig", "replace"))
    if "\0" in text and _CONFIGS.search(text.replace("\0", "")):
        raise _unfit(file.path, "it is not saved as UTF-8")
    is_whole = file.size <= MOST_CARD_BYTES
    if file.base_name == "README.md":
        header = _HEADER.match(text)
        text, is_whole = (header[1], is_whole or bool(header[2])) if header else ("", True)
    if not is_whole:
        raise _unfit(file.path, f"its YAML has more than {MOST_CARD_BYTES >> 20} MB")
    if not _CONFIGS.search(text):
        return {}
    return _load_yaml(file.path, text)


def _load_yaml(path: str, text: str) -> dict[str, Any]:
    import yaml

    loader = type("TextLoader", (yaml.SafeLoader,), {})
    # Names stay text: a subset may be called `no` or `2020.10`.
    loader.yaml_implicit_resolvers = {  # type: ignore[attr-defined]
        first: [each for each in resolvers if each[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    try:
        found = yaml.load(text, loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise _unfit(path, f"its YAML is not valid ({' '.join(str(error).split()):.300})") from None
    return found if isinstance(found, dict) else {}


def _default(path: str, configs: Mapping[str, Mapping[str, Any]], infos: Any) -> str | None:
    def is_marked(flag: Any) -> bool:
        return isinstance(flag, str | bool) and str(flag).lower() in _TRUE

    marked = [name for name, each in configs.items() if name == "default" or is_marked(each.get("default"))]
    if len(configs) == 1 or len(marked) == 1:
        return next(iter(marked or configs))
    if marked:
        raise ValueError(f"{path} names several default subsets. Pass one of {list(configs)} as subset.")
    infos = [infos] if isinstance(infos, dict) else infos
    name = infos[0].get("config_name") if _is_list_of(dict, infos) and len(infos) == 1 else None
    return name if isinstance(name, str) else None


def _patterns(path: str, given: Any) -> dict[str, list[str]] | None:
    if given is None:
        return None
    splits = given if _is_list_of(dict, given) and given else [{"split": "train", "path": given}]
    patterns: dict[str, Any] = {}
    for each in splits:
        split, paths = each.get("split"), each.get("path")
        paths = [paths] if isinstance(paths, str) else paths
        if not isinstance(split, str) or split in patterns or not _is_list_of(str, paths):
            raise _unfit(
                path,
                "data_files must be paths, or a list with a split and a path for each split, but it has "
                f"{reprlib.repr(each)}",
            )
        patterns[split] = paths
    return patterns


def _inside(card: str, path: str) -> str:
    plain = posixpath.normpath(path)
    if "://" in path or plain.startswith(("/", "../")) or plain == "..":
        raise _unfit(card, f"its path {path!r} leads out of the dataset's folder")
    return plain


def _hidden_parts(path: str) -> int:
    return sum(part.startswith((".", "_")) for part in path.split("/"))


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, kind) for each in value)


def _unfit(path: str, problem: str) -> ValueError:
    return ValueError(
        f"Cannot follow the dataset card {path}, because {problem}. Correct it, or pass a glob of the files "
        "that you want."
    )
