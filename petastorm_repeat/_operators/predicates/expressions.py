"""A `pyarrow.compute.Expression`, taken apart so that its comparisons mean what those of `filters` mean.

Arrow shows an expression's parts only in its pickle. That is an IPC file whose metadata lists the calls,
fields and literals in order, and whose one row holds the literals and the calls' options.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat._columns import normalize_column
from petastorm_repeat._operators.predicates.conditions import COMPARISONS, Condition
from petastorm_repeat._operators.predicates.logic import AllOf, AnyOf, Not
from petastorm_repeat._operators.predicates.value_set import ValueSet, plain

_OPERATORS = {kernel: operator for operator, (_, kernel) in COMPARISONS.items()}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True)
class Computed:
    """A part that is no plain comparison, which Arrow evaluates."""

    expression: pc.Expression
    columns: tuple[str, ...]

    def passes(self, table: pa.Table) -> np.ndarray:
        import pyarrow.dataset

        columns = {name: normalize_column(table[name], table.field(name)) for name in self.columns}
        rows = pyarrow.dataset.dataset(pa.table(columns or {"rows": pa.nulls(table.num_rows)}))
        try:
            answers = rows.to_table({"passes": self.expression}, use_threads=False)["passes"]
        except pa.ArrowException as error:
            raise ValueError(
                f"filters cannot compute {self.expression} on columns of the types {rows.schema.types} "
                f"({error}). Cast the columns in the expression, or use a predicate."
            ) from error
        if answers.type not in (pa.bool_(), pa.null()):
            raise ValueError(
                f"An expression in filters must give booleans, but {self.expression} gives {answers.type}. "
                "Compare it with a value."
            )
        return np.asarray(answers.cast(pa.bool_()).fill_null(False))


@dataclass(frozen=True)
class _Node:
    kind: str  # "call", "literal", "field_ref" or "nested_field_ref"
    name: str
    arguments: tuple[_Node, ...] = ()
    value: Any = None  # a literal's scalar, or a call's options


def expression_test(expression: pc.Expression) -> Any:
    """The test that keeps the rows for which the expression is true: not false, and not null."""
    return _test(_parse(expression), wanted=True)


def expression_parts(expression: pc.Expression) -> list[Any]:
    """All that it says, as plain values. `str()` cuts long sets short, and the pickle keeps their order."""

    def parts(node: _Node) -> list[Any]:
        value = node.value
        if node.kind == "call" and node.name == "is_in":
            listed = value["value_set"].values
            members = listed.to_pylist() if listed.type.num_fields else ValueSet(listed)
            value = [members, value["null_matching_behavior"].as_py()]
        elif value is not None:
            value = [str(value.type), value.as_py()]
        return [node.kind, node.name, [parts(each) for each in node.arguments], value]

    return parts(_parse(expression))


def _parse(expression: pc.Expression) -> _Node:
    try:
        file = pa.ipc.open_file(expression.__reduce__()[1][0])
    except pa.ArrowException as error:
        raise ValueError(
            f"An expression in filters must name its columns, but got {expression} ({error}). "
            "Write pyarrow.compute.field('name')."
        ) from error
    row = file.get_batch(0)
    entries = _metadata_entries(file.schema)

    def node(kind: str, name: str) -> _Node:
        if kind == "literal":
            return _Node(kind, "", value=row.column(int(name))[0])
        if kind != "call":
            steps = int(name) if kind == "nested_field_ref" else 0
            return _Node(kind, name, tuple(node(*next(entries)) for _ in range(steps)))
        if name == "random":
            raise ValueError(
                f"filters must keep the same rows each time, but got {expression}. To draw a sample, use "
                "the predicate in_pseudorandom_split."
            )
        arguments, options = [], None
        while (entry := next(entries))[0] != "end":
            if entry[0] == "options":
                options = row.column(int(entry[1]))[0]
            else:
                arguments.append(node(*entry))
        return _Node(kind, name, tuple(arguments), options)

    return node(*next(entries))


def _metadata_entries(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """Read from the schema's IPC message, a flatbuffer: `Schema.metadata` keeps one entry of each name."""
    data = pa.ipc.read_message(schema.serialize()).metadata.to_pybytes()

    def number(at: int, form: str = "<i") -> int:
        return struct.unpack_from(form, data, at)[0]

    def follow(table: int, field: int) -> int:
        at = table + number(table - number(table) + 4 + 2 * field, "<H")
        return at + number(at)

    def text(at: int) -> str:
        return data[at + 4 : at + 4 + number(at)].decode()

    pairs = follow(follow(number(0), 2), 2)  # Message.header, then Schema.custom_metadata
    for at in range(pairs + 4, pairs + 4 + 4 * number(pairs), 4):
        yield text(follow(at + number(at), 0)), text(follow(at + number(at), 1))


def _test(node: _Node, *, wanted: bool) -> Any:
    """The test that keeps the rows in which the node is `wanted`. A null is neither true nor false."""
    call = node.name if node.kind == "call" else None
    if call == "invert":
        return _test(node.arguments[0], wanted=not wanted)
    if call in ("and_kleene", "or_kleene"):
        join = AllOf if (call == "and_kleene") == wanted else AnyOf
        return join(tuple(_test(each, wanted=wanted) for each in node.arguments))
    condition = _condition(node) if call else None
    if condition is None:
        expression = _expression(node)
        return Computed(expression if wanted else ~expression, tuple(dict.fromkeys(_columns(node))))
    if wanted:
        return condition
    if condition.operator not in COMPARISONS:
        return Not(condition)
    return AllOf((Not(condition), Condition(condition.column, "not in", ValueSet([None]))))


def _condition(call: _Node) -> Condition | None:
    kinds = [each.kind for each in call.arguments]
    if call.name in _OPERATORS and sorted(kinds) == ["field_ref", "literal"]:
        operator, (field, literal) = _OPERATORS[call.name], call.arguments
        if field.kind == "literal":
            operator, field, literal = _MIRRORED.get(operator, operator), literal, field
        if literal.value.type.num_fields or plain(literal.value) is None:
            return None
        return Condition(field.name, operator, ValueSet([literal.value]))
    if kinds != ["field_ref"]:
        return None
    column = call.arguments[0].name
    if call.name == "is_valid":
        return Condition(column, "not in", ValueSet([None]))
    if call.name == "is_null" and not (call.value is not None and call.value["nan_is_null"].as_py()):
        return Condition(column, "in", ValueSet([None]))
    if call.name == "is_in" and call.value["null_matching_behavior"].as_py() == 0:  # A null finds a null.
        listed = call.value["value_set"].values
        return None if listed.type.num_fields else Condition(column, "in", ValueSet(listed))
    return None


def _columns(node: _Node) -> Iterator[str]:
    if node.kind == "field_ref":
        yield node.name
    for each in node.arguments[:1] if node.kind == "nested_field_ref" else node.arguments:
        yield from _columns(each)


def _expression(root: _Node) -> pc.Expression:
    """The inverse of `_parse`."""
    values = [pa.nulls(1)]  # There must be a row, even with no literal.

    def entries(node: _Node) -> Iterator[tuple[str, str]]:
        if node.kind != "literal":
            yield node.kind, node.name
        for each in node.arguments:
            yield from entries(each)
        if node.value is not None:
            values.append(pa.repeat(node.value, 1))
            yield "literal" if node.kind == "literal" else "options", str(len(values) - 1)
        if node.kind == "call":
            yield "end", node.name

    metadata = pa.KeyValueMetadata(list(entries(root)))
    row = pa.RecordBatch.from_arrays(values, [""] * len(values), metadata=metadata)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, row.schema) as writer:
        writer.write_batch(row)
    return pc.scalar(True).__reduce__()[0](sink.getvalue())
