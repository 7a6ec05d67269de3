"""Every public name of Petastorm is here with its signature, or is listed in the migration page."""

import ast
import importlib
import importlib.util
import inspect
import re
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from petastorm_repeat import make_reader
from tests.support.datasets import write_ids

pytestmark = [pytest.mark.legacy, pytest.mark.filterwarnings("ignore")]
PAGE = Path(__file__).parents[2] / "docs" / "migration.md"


def left_out():
    """The names and patterns in the first column of the page's last table."""
    rows = PAGE.read_text().partition("## Names that are left out")[2].splitlines()
    return [name for row in rows if row.startswith("|") for name in re.findall("`(.+?)`", row.split("|")[1])]


def public_modules():
    root = Path(importlib.util.find_spec("petastorm").origin).parent
    for path in sorted(root.rglob("*.py")):
        parts = path.relative_to(root).with_suffix("").parts
        if "tests" not in parts:
            yield ".".join(part for part in parts if part != "__init__"), path


def defined_names(path):
    """What a module itself defines: functions, classes and constants, but not what it imports."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign):
            yield from (target.id for target in node.targets if isinstance(target, ast.Name))


def accepts_the_same_calls(theirs, ours):
    """The same names in the same order with the same defaults. We may add defaults and optional arguments."""

    def shown(value):
        return getattr(value, "__name__", None) or repr(getattr(value, "value", value))

    wanted, found = (list(inspect.signature(function).parameters.values()) for function in (theirs, ours))
    names = {old.name for old in wanted}
    found = [p for p in found if p.name in names or p.kind != p.KEYWORD_ONLY or p.default is p.empty]
    for old, new in zip(wanted, found, strict=False):
        is_variadic = old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD)
        same = (old.kind == new.kind and (is_variadic or old.name == new.name)) or old.name in ("self", "cls")
        keeps_default = old.default is not old.empty and old.name != "rows_capacity"  # Theirs loses rows.
        if not same or (keeps_default and shown(old.default) != shown(new.default)):
            return False
    added = found[len(wanted) :]
    return len(found) >= len(wanted) and all(
        p.default is not p.empty or p.kind == p.VAR_KEYWORD for p in added
    )


def differences(name, theirs, ours):
    if inspect.isclass(theirs):
        if "__init__" in vars(theirs) and not accepts_the_same_calls(theirs, ours):
            yield name
        for member in (member for member in vars(theirs) if not member.startswith("_")):
            if not hasattr(ours, member):
                yield f"{name}.{member}"
            elif inspect.isroutine(getattr(theirs, member)):
                yield from differences(f"{name}.{member}", getattr(theirs, member), getattr(ours, member))
    elif inspect.isroutine(theirs):
        if not accepts_the_same_calls(theirs, ours):
            yield name
    elif isinstance(theirs, str | bytes | int) and theirs != ours:
        yield name


def test_the_page_lists_exactly_what_differs(monkeypatch, tmp_path):
    # PyTorch is not in this environment, and only signatures are wanted.
    torch = MagicMock(__version__="2.2.0")
    torch.utils.data.IterableDataset = object
    for name in (
        "torch",
        "torch.distributed",
        "torch.optim",
        "torch.optim.optimizer",
        "torch.utils",
        "torch.utils.data",
        "torch.utils.data.dataloader",
    ):
        monkeypatch.setitem(sys.modules, name, torch.utils.data if name == "torch.utils.data" else torch)

    found, compared = [], 0
    for module, path in public_modules():
        if any(module.startswith(f"{name}.") for name in found):
            continue
        if importlib.util.find_spec(f"petastorm_repeat.{module}".rstrip(".")) is None:
            found.append(module)
            continue
        theirs, ours = (
            importlib.import_module(f"{p}.{module}".rstrip(".")) for p in ("petastorm", "petastorm_repeat")
        )
        for name in dict.fromkeys(defined_names(path)):
            if name.startswith("_") or name == "logger":
                continue
            compared += 1
            if hasattr(ours, name):
                found += differences(f"{module}.{name}", getattr(theirs, name), getattr(ours, name))
            else:
                found.append(f"{module}.{name}")
    assert compared > 80
    with make_reader(write_ids(tmp_path, [1])) as reader:
        found = [name for name in found if name not in [f"reader.Reader.{member}" for member in vars(reader)]]
    assert [name for name in found if not any(fnmatchcase(name, listed) for listed in left_out())] == []
    assert [listed for listed in left_out() if not any(fnmatchcase(name, listed) for name in found)] == []
