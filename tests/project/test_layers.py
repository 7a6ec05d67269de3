"""Imports point down only, and make no cycle between files."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "petastorm_repeat"
# A package may import itself and the rows below its own. Public modules stand above them all.
LAYERS = [
    {"_spark", "_validation"},
    {"_adapters", "_writing", "_epochs"},
    {"_mixing"},
    {"_opening"},
    {"_outputs"},
    {"_petastorm"},
    {"_runtime"},
    {"_samples"},
    {"_sources"},
    {"_agreement"},
    {"_formats"},
    {"_operators"},
    {"_options"},
    {"_order"},
    {"_columns"},
    {"_schema"},
    {"_sharing"},
    {"_meter"},
    {"_cpython"},
    {"_checks"},
    {"errors"},
]
FRAMEWORKS = {"tensorflow", "keras", "torch", "pyspark"}
FORBIDDEN = {
    "_validation": {"_order", "_operators", "_runtime"},
    "_order": {"pyarrow", "_columns", "os", *FRAMEWORKS},
    "_epochs": {"pyarrow", "_runtime", "_sources", *FRAMEWORKS},
    **dict.fromkeys(["_runtime", "_sources", "_formats", "_operators", "_columns"], FRAMEWORKS),
}


def imported_names(path):
    """The dotted name of all that a file imports, even inside a function or only for type checking."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def imports_of(path):
    """For each import: the part of our package, or the other package, and which it is."""
    for name in imported_names(path):
        top, _, rest = name.partition(".")
        yield (rest.partition(".")[0], True) if top == PACKAGE.name else (top, False)


def cycle_in(package):
    """Modules of which each is imported by the next, and the last is the first. None if there are none."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in sorted(package.rglob("*.py"))
    }

    def needed(module, name):
        """The module that holds the name, and the packages that Python must import to reach it."""
        parts = (name if name in paths else name.rpartition(".")[0]).split(".")
        above = {".".join(parts[:depth]) for depth in range(1, len(parts))}
        return {".".join(parts), *(each for each in above if not f"{module}.".startswith(f"{each}."))}

    imported = {
        module: sorted({each for name in imported_names(path) for each in needed(module, name)})
        for module, path in paths.items()
    }
    try:
        graphlib.TopologicalSorter(imported).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def files_of(part):
    return [*(PACKAGE / part).rglob("*.py"), *PACKAGE.glob(f"{part}.py")]


def test_every_private_part_has_a_layer():
    private = {path.stem for path in PACKAGE.glob("_[!_]*")}
    assert private == set().union(*LAYERS) - {"errors"}


@pytest.mark.parametrize(
    ("depth", "part"), [(d, part) for d, layer in enumerate(LAYERS) for part in sorted(layer)]
)
def test_imports_point_down(depth, part):
    allowed = {part, "__version__"}.union(*LAYERS[depth + 1 :])
    assert files_of(part)
    wrong = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in files_of(part)
        for name, is_ours in imports_of(path)
        if (is_ours and name not in allowed) or name in FORBIDDEN.get(part, ())
    ]
    assert wrong == []


def test_no_files_import_each_other():
    assert cycle_in(PACKAGE) is None


@pytest.mark.parametrize(
    "way_back",
    ["def later():\n    from made import first", "if TYPE_CHECKING:\n    from made.first import Name"],
)
def test_a_cycle_is_found_wherever_its_imports_stand(tmp_path, way_back):
    (tmp_path / "made/inner").mkdir(parents=True)
    (tmp_path / "made/first.py").write_text("from made.inner import Name")
    (tmp_path / "made/inner/__init__.py").write_text("import made.inner.last")
    (tmp_path / "made/inner/last.py").write_text(way_back)
    assert set(cycle_in(tmp_path / "made")) == {"made.first", "made.inner", "made.inner.last"}
