"""Builds the value of a stored pickle from the table of known names, within limits."""

from typing import Any

from petastorm_repeat._schema.pickle_names import BUILDERS, RECONSTRUCTOR, TYPES, resolve
from petastorm_repeat._schema.pickle_tree import MAX_DEPTH, Call, Name, parse

# A pickle may refer to one value many times. Counting every use, it may have this many values.
_BASE_WEIGHT = 2_000_000
_WEIGHT_PER_BYTE = 8


def load(data: bytes, *, max_bytes: int, max_steps: int) -> Any:
    if len(data) > max_bytes:
        raise ValueError(f"it has {len(data):,} bytes, and the limit is {max_bytes:,}")
    tree = parse(data, resolve, max_steps)
    return _Builder(_BASE_WEIGHT + _WEIGHT_PER_BYTE * len(data)).build(tree, 0)[0]


class _Builder:
    def __init__(self, max_weight: int):
        self.max_weight = max_weight
        self.weight = 0
        self.built: dict[int, tuple[Any, int, int]] = {}  # By id of the node: value, height, weight.

    def build(self, node: Any, depth: int) -> tuple[Any, int]:
        """The node's value and its height. A cycle shows as too great a depth."""
        kind = type(node)
        if kind is Name:
            value, height, weight = TYPES.get(node, node), 0, 1
        elif kind not in (Call, list, tuple):
            value, height, weight = node, 0, 1 + (len(node) // 8 if kind in (str, bytes, bytearray) else 0)
        elif id(node) in self.built:
            value, height, weight = self.built[id(node)]
        elif depth < MAX_DEPTH:
            before = self.weight
            value, height = self._build_parts(node, depth)
            self.built[id(node)] = value, height, self.weight - before + 1
            weight = 1
        else:
            value, height, weight = None, 1, 0
        if depth + height > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
        self.weight += weight
        if self.weight > self.max_weight:
            raise ValueError(f"it unfolds to more than {self.max_weight:,} values")
        return value, height

    def _build_parts(self, node: Any, depth: int) -> tuple[Any, int]:
        if not isinstance(node, Call):
            values, height = self._build_all(node, depth)
            return type(node)(values), height
        target, arguments = _target_and_arguments(node)
        values, height = self._build_all([node.state, *arguments, *node.items], depth)
        end = 1 + len(arguments)
        return BUILDERS[target](Call(target, tuple(values[1:end]), values[0], values[end:])), height

    def _build_all(self, nodes: Any, depth: int) -> tuple[list[Any], int]:
        values, tallest = [], 0
        for node in nodes:
            value, height = self.build(node, depth + 1)
            values.append(value)
            if height > tallest:
                tallest = height
        return values, tallest + 1


def _target_and_arguments(call: Call) -> tuple[Name, tuple[Any, ...]]:
    target, arguments = call.target, call.arguments
    if target == RECONSTRUCTOR:  # How protocols 0 and 1 make an instance.
        target, _, contents = arguments
        arguments = () if contents is None else contents
    if not isinstance(target, Name) or not isinstance(arguments, tuple):
        raise ValueError("it calls something that is not a class")
    if target not in BUILDERS:
        raise ValueError(f"it calls {target}, which may only be named")
    return target, arguments
