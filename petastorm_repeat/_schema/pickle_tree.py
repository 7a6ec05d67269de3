"""Reads a pickle as a tree of data. Nothing that it names is looked up, imported or called.

Python's own unpickler will not do, even with `find_class` replaced: a few bytes make it allocate
gigabytes, hash for ever or overflow the stack.
"""

from __future__ import annotations

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

MAX_DEPTH = 64
MAX_STACK = 1_000_000
MAX_INTEGER_BITS = 256


@dataclass(frozen=True, slots=True)
class Name:
    """A reference to a class or a function."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, slots=True)
class Call:
    """An object: what makes it, then the state and the items that are put into it."""

    target: Any
    arguments: Any = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)  # For a mapping, keys and values in turn.


DICT, SET, FROZENSET = (Name("builtins", name) for name in ("dict", "set", "frozenset"))

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "FLOAT", "BINFLOAT", "NONE"),
    *("UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8", "LONG", "LONG1", "LONG4"),
}
_PYTHON2_STRINGS = {"STRING", "BINSTRING", "SHORT_BINSTRING"}
_CONSTANTS: dict[str, Callable[[], Any]] = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": lambda: Call(DICT),
    "EMPTY_SET": lambda: Call(SET),
}
_COLLECTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "TUPLE": tuple,
    "LIST": list,
    "DICT": lambda items: Call(DICT, items=items),
    "FROZENSET": lambda items: Call(FROZENSET, items=items),
}
_OPERAND_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}


def parse(data: bytes, resolve: Callable[[str, str], Name], max_steps: int) -> Any:
    """The pickle's value, made of literals, lists, tuples, `Name`s and `Call`s. It may have cycles.

    `resolve` sees each name as soon as it is read, and raises to refuse it.
    """
    parser = _Parser(resolve)
    for step, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if step >= max_steps:
            raise ValueError(f"it has more than {max_steps:,} instructions")
        parser.run(opcode.name, argument)
        if len(parser.stack) > MAX_STACK:
            raise ValueError(f"it holds more than {MAX_STACK:,} loose values")
    if parser.outer_stacks or len(parser.stack) != 1:
        raise ValueError("it does not end with exactly one value")
    return parser.stack[0]


class _Parser:
    def __init__(self, resolve: Callable[[str, str], Name]):
        self.resolve = resolve
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def run(self, op: str, argument: Any) -> None:
        stack = self.stack
        if op in _LITERALS:
            if isinstance(argument, int) and argument.bit_length() > MAX_INTEGER_BITS:
                raise ValueError(f"it holds an integer of more than {MAX_INTEGER_BITS} bits")
            stack.append(argument)
        elif op in ("MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT"):
            if argument is not None and not 0 <= argument < 2**32:
                raise ValueError("it has an impossible reference number")
            self.memo[len(self.memo) if argument is None else argument] = stack[-1]
        elif op in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(self.memo[argument])
        elif op == "MARK":
            if len(self.outer_stacks) >= MAX_DEPTH:
                raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
            self.outer_stacks.append(stack)
            self.stack = []
        elif op in ("TUPLE1", "TUPLE2", "TUPLE3"):
            stack.append(tuple(self._operands(op)))
        elif op in ("REDUCE", "NEWOBJ"):
            arguments = stack.pop()
            stack.append(Call(stack.pop(), arguments))
        elif op in ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS"):
            items = self._operands(op)
            container = self.stack[-1]
            (container if isinstance(container, list) else container.items).extend(items)
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op]())
        elif op in _COLLECTIONS:
            items = self._operands(op)
            self.stack.append(_COLLECTIONS[op](items))
        elif op in _PYTHON2_STRINGS:
            # Text or bytes, no one can say yet. This decoding can be undone exactly.
            stack.append(argument.encode("latin-1").decode("utf-8", "surrogateescape"))
        elif op == "BUILD":
            state = stack.pop()
            if not isinstance(stack[-1], Call):
                raise ValueError("it sets attributes on something that it did not make")
            stack[-1].state = state
        elif op in ("GLOBAL", "STACK_GLOBAL", "INST"):
            self._push_name(op, argument)
        elif op not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it uses the instruction {op}, which no schema or index needs")

    def _operands(self, op: str) -> list[Any]:
        if op in _OPERAND_COUNTS:
            return [self.stack.pop() for _ in range(_OPERAND_COUNTS[op])][::-1]
        operands, self.stack = self.stack, self.outer_stacks.pop()
        return operands

    def _push_name(self, op: str, argument: Any) -> None:
        if op == "STACK_GLOBAL":
            name, module = self.stack.pop(), self.stack.pop()
        else:
            module, _, name = argument.partition(" ")
        if not isinstance(module, str) or not isinstance(name, str):
            raise ValueError("it names a class by something other than text")
        resolved = self.resolve(module, name)
        if op == "INST":
            raise ValueError(f"it makes {resolved} as an old-style class")
        self.stack.append(resolved)
