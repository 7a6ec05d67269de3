"""Named tuples whose fields may have any name that a column can have."""

from __future__ import annotations

from operator import itemgetter
from typing import Any, ClassVar

_CLASSES: dict[tuple[str, tuple[str, ...]], type] = {}


class _Row(tuple):
    """What `collections.namedtuple` makes, without its demand that names be identifiers."""

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]]
    _field_defaults: ClassVar[dict[str, Any]] = {}
    _make: ClassVar[Any] = classmethod(tuple.__new__)

    def __new__(cls, /, *values: Any, **named: Any) -> _Row:
        if not named and len(values) == len(cls._fields):
            return tuple.__new__(cls, values)
        rest = cls._fields[len(values) :]
        if len(values) > len(cls._fields) or named.keys() != set(rest):
            raise TypeError(
                f"{cls.__name__} needs exactly the fields {list(cls._fields)}, "
                f"but got {len(values)} by position and {list(named)} by name."
            )
        return tuple.__new__(cls, (*values, *(named[name] for name in rest)))

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, /, **changes: Any) -> _Row:
        if unknown := [name for name in changes if name not in self._fields]:
            raise ValueError(f"Only the fields {list(self._fields)} can be replaced, but got {unknown}.")
        return self._make(map(changes.get, self._fields, self))

    def __repr__(self) -> str:
        cells = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
        return f"{type(self).__name__}({cells})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self).__name__, self._fields, tuple(self))


def named_row_class(name: str, field_names: tuple[str, ...]) -> Any:
    """One class for each name and field list, because tf.data compares element types by identity."""
    key = (name, field_names)
    if key not in _CLASSES:
        getters = {
            field: property(itemgetter(position))
            for position, field in enumerate(field_names)
            if not _is_reserved(field)
        }
        members = {**getters, "__slots__": (), "_fields": field_names, "__match_args__": field_names}
        _CLASSES.setdefault(key, type(name, (_Row,), members))
    return _CLASSES[key]


def _is_reserved(name: str) -> bool:
    """Whether the row's class needs this name. That column is reached by position or by `_asdict()`."""
    is_special = name.startswith("__") and name.endswith("__") and hasattr(_Row, name)
    return is_special or name in vars(_Row) or name in ("_fields", "__qualname__", "__classcell__")


def _rebuild(name: str, field_names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return named_row_class(name, field_names)._make(values)
