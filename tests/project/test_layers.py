"""Imports point down only."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "petastorm_repeat"
# A package may import itself and the rows below its own. Public modules stand above them all.
LAYERS = [
    {"_spark", "_validation"},
    {"_adapters", "_writing", "_epochs"},
    {"_mixing"},
    {"_opening"},
    {"_petastorm"},
    {"_runtime"},
    {"_samples"},
    {"_sources"},
    {"_formats"},
    {"_operators"},
    {"_options"},
    {"_order"},
    {"_columns"},
    {"_schema"},
    {"_sharing"},
    {"_meter"},
    {"_cpython", "_agreement"},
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


def imports_of(path):
    """Each import, even inside a function: the part of our package, or the other package, and which it is."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                top, _, rest = (prefix + alias.name).partition(".")
                yield (rest.partition(".")[0], True) if top == PACKAGE.name else (top, False)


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
