"""Reads a traced function, to tell whether it gives the same values however many rows it is given at once.

Only ops that cannot fail on a value are accepted, since one bad row would take its whole batch with it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from petastorm_repeat._adapters.tensorflow import private_api


class Rows(NamedTuple):
    """A tensor in which each row's value follows from that row alone."""

    made_by: str | None = None  # "sum" or "product", of floats
    has_one_term: bool = True  # The other terms of that are constant scalars.


# None is a tensor that is the same for every row. Text says why it is neither.
Finding = Rows | str | None

_ARITHMETIC = {"AddV2": "sum", "Sub": "sum", "Mul": "product", "RealDiv": "product"}
_DIVISIONS = {"FloorDiv", "FloorMod", "RealDiv"}
_ELEMENTWISE = {
    *("Identity", "StopGradient", "Cast", "ZerosLike", "OnesLike", "SelectV2", *_ARITHMETIC, *_DIVISIONS),
    *("Neg", "Abs", "Square", "Floor", "Ceil", "Round", "Maximum", "Minimum"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "IsNan", "IsFinite", "IsInf"),
    *("LogicalAnd", "LogicalOr", "LogicalNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
}
_REDUCTIONS = {"Sum", "Max", "Min", "All", "Any"}
_JOINS = {"Pack", "ConcatV2"}
# Only the first input of these may follow the row. The others say what to do with it.
_ON_THE_FIRST = {
    *("OneHot", "Reshape", "ExpandDims", "Squeeze", "Transpose", "Unpack", "EnsureShape", "StridedSlice"),
    *("ReverseV2", "Slice", "Pad", "Tile", *_REDUCTIONS),
}
# Their kernels use one algorithm for whole vector registers and another for the rest, or add in any order.
_ROUNDED = {"Exp", "Log", "Log1p", "Sqrt", "Rsqrt", "Pow", "Tanh", "Sigmoid", "Sin", "Cos", "Mean", "MatMul"}


def findings(graph: tf.Graph, inputs: Sequence[Finding], *, has_row_axis: bool) -> dict[str, Finding]:
    """For each tensor, by name. With `has_row_axis` the function was traced on a batch, not on a row."""
    found: dict[str, Finding] = {tensor.name: None for tensor in graph.inputs}  # Captures come last.
    found.update(zip((tensor.name for tensor in graph.inputs), inputs, strict=False))
    for op in graph.get_operations():
        if op.type != "Placeholder":
            results = _results(op, [found[tensor.name] for tensor in op.inputs], has_row_axis)
            # An op with no outputs stands under its own name.
            found.update(zip([tensor.name for tensor in op.outputs] or [op.name], results, strict=False))
    return found


def first_reason(found: Iterable[Finding]) -> str | None:
    return next((finding for finding in found if isinstance(finding, str)), None)


def _results(op: tf.Operation, given: list[Finding], has_row_axis: bool) -> list[Finding]:
    finding: Finding = first_reason(given)
    if finding is None and op.type == "PartitionedCall" and (inner := private_api.called_graph(op)):
        found = findings(inner, given, has_row_axis=has_row_axis)
        if (finding := first_reason(found.values())) is None:
            return [found[tensor.name] for tensor in inner.outputs]
    if finding is None and op.op_def.is_stateful:
        finding = f"its op {op.type} has a state or an effect"
    if finding is None and any(given):
        finding = _why_not_the_same(op, given) or _why_not_by_row(op, given, has_row_axis) or _rows(op, given)
    return [finding] * max(len(op.outputs), 1)


def _why_not_the_same(op: tf.Operation, given: list[Finding]) -> str | None:
    dtype = op.inputs[0].dtype
    if op.type in ("Max", "Min", "Maximum", "Minimum") and dtype.is_floating:
        has_no_zero = op.type in _ELEMENTWISE and any(_constant(each, 0).all() for each in op.inputs)
        if not has_no_zero:
            return f"its op {op.type} may choose differently between 0.0 and -0.0 on a batch"
    if op.type in _ROUNDED or dtype.is_complex or (op.type in _REDUCTIONS and dtype.is_floating):
        return f"its op {op.type} may round differently on a batch"
    if not (op.type in _ELEMENTWISE | _JOINS or (op.type in _ON_THE_FIRST and not any(given[1:]))):
        return f"its op {op.type} is not known to do the same on a batch"
    if op.type == "Cast" and dtype.is_floating and op.outputs[0].dtype.is_integer:
        return "its cast of a float to an integer may overflow differently on a batch"
    if op.type in _DIVISIONS and dtype.is_integer and not (_constant(op.inputs[1], 0) > 0).all():
        return f"its op {op.type} may fail on a row, by dividing by zero"
    if op.type == "EnsureShape" and not op.inputs[0].shape.is_subtype_of(op.outputs[0].shape):
        return "its op EnsureShape may fail on a row"
    return None


def _why_not_by_row(op: tf.Operation, given: list[Finding], has_row_axis: bool) -> str | None:
    pairs = list(zip(op.inputs, given, strict=True))
    shapes = [tensor.shape for tensor in (*(tensor for tensor, rows in pairs if rows), *op.outputs)]
    if has_row_axis:
        if not (all(shape.rank and shape[0] is None for shape in shapes) and _keeps_rows(op, shapes)):
            return f"its op {op.type} may mix the rows of a batch"
        shapes = [shape[1:] for shape in shapes]
    shapes += [tensor.shape for tensor, rows in pairs if not rows]
    return (
        None
        if all(each.is_fully_defined() for each in shapes)
        else f"the shapes of its op {op.type} may vary"
    )


def _keeps_rows(op: tf.Operation, shapes: list[tf.TensorShape]) -> bool:
    """For an op whose tensors of rows all have a first axis of unknown length, whether it is the same one."""
    before, after = shapes[0], shapes[-1]
    if op.type in _ELEMENTWISE:
        return len({shape.rank for shape in shapes}) == 1
    if op.type == "Reshape":
        return before[1:].num_elements() == after[1:].num_elements() and _constant(op.inputs[1], [0])[0] == -1
    if op.type in ("ConcatV2", "ReverseV2"):
        return bool((_constant(op.inputs[-1], 0) % after.rank).all())
    if op.type == "StridedSlice":
        strides = _constant(op.inputs[3], [0])
        if op.get_attr("ellipsis_mask") & 1:
            return len(strides) - 1 - op.get_attr("new_axis_mask").bit_count() < before.rank
        return bool(op.get_attr("begin_mask") & op.get_attr("end_mask") & 1) and strides[0] == 1
    return op.type not in ("Slice", "Pad", "Tile")


def _rows(op: tf.Operation, given: list[Finding]) -> Finding:
    """TensorFlow's optimizer regroups long sums and products by their shapes, which changes the rounding."""
    if op.type in _ON_THE_FIRST | {"Identity", "StopGradient", "Neg"}:  # It may remove these first.
        return given[0]
    if op.type not in _ARITHMETIC or not op.inputs[0].dtype.is_floating:
        return Rows()
    kind, terms = _ARITHMETIC[op.type], [each for each in given if isinstance(each, Rows)]
    has_scalar = any(
        not rows and tensor.shape.rank == 0 for tensor, rows in zip(op.inputs, given, strict=True)
    )
    is_long = any(each.made_by == kind and not (each.has_one_term and has_scalar) for each in terms)
    if is_long or (kind == "sum" and [each.made_by for each in terms] == ["product", "product"]):
        return f"TensorFlow may regroup its {kind} of three or more floats on a batch"
    return Rows(kind, has_scalar)


def _constant(tensor: tf.Tensor, otherwise: object) -> np.ndarray:
    value = tf.get_static_value(tensor)
    return np.asarray(otherwise if value is None else value)
