"""The description of one column, and what it asks of its codec."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import DTypeLike
    from pyspark.sql.types import DataType


ScalarType: TypeAlias = "DTypeLike | type"
Shape: TypeAlias = Iterable[int | None] | int | None


class _Field(NamedTuple):
    name: str
    numpy_dtype: Any
    shape: tuple[int | None, ...]
    codec: Any = None
    nullable: bool = False


class UnischemaField(_Field):
    """Describes one column. Two fields are equal when everything but their codecs is.

    Args:
        name: The column's name.
        numpy_dtype: The type of a decoded value: a NumPy scalar class or `decimal.Decimal`. A `numpy.dtype`,
            its name or a built-in type stands for its scalar class.
        shape: The shape of one value, which is `()` for a scalar. None or -1 in it is a size that varies.
        codec: How values are stored. None stores them as they are.
        nullable: Whether a value may be None.

    Raises:
        ValueError: `name` is not a string, or `shape` holds something other than sizes.
    """

    __slots__ = ()

    def __new__(
        cls,
        name: str,
        numpy_dtype: ScalarType,
        shape: Shape,
        codec: DataframeColumnCodec | None = None,
        nullable: bool = False,
    ) -> UnischemaField:
        if not isinstance(name, str):
            raise ValueError(f"A field's name must be a string, but got {name!r}.")
        return super().__new__(cls, name, _scalar_class(numpy_dtype), _shape(name, shape), codec, nullable)

    def __eq__(self, other: object) -> bool:
        return _identity(self) == _identity(other) if is_field(other) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return _identity(self) != _identity(other) if is_field(other) else NotImplemented

    def __hash__(self) -> int:
        return hash(_identity(self))


class DataframeColumnCodec:
    """The base of all codecs. A subclass must be passed to `register_codec` to be stored or loaded."""

    def encode(self, unischema_field: UnischemaField, value: Any) -> Any:
        """Turn a value into the cell that stores it.

        Args:
            unischema_field: The field to which the value belongs.
            value: The value, which is not None.

        Returns:
            A cell of the type `spark_dtype()`.

        Raises:
            ValueError: The value does not fit the field's type or shape, or the codec cannot store it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define encode().")

    def decode(self, unischema_field: UnischemaField, value: Any) -> Any:
        """Turn a stored cell back into its value.

        Args:
            unischema_field: The field to which the cell belongs.
            value: The cell, which is not None.

        Returns:
            The value that a reader delivers.

        Raises:
            ValueError: The cell is damaged, or is not of this codec.
        """
        raise NotImplementedError(f"{type(self).__name__} must define decode().")

    def spark_dtype(self) -> DataType | str:
        """The cells' pyspark type. A subclass may return a name such as 'binary', and need no pyspark."""
        raise NotImplementedError(f"{type(self).__name__} must define spark_dtype().")

    def __str__(self) -> str:
        return f"{type(self).__name__}()"

    def __repr__(self) -> str:
        return str(self)


def is_field(value: Any) -> bool:
    """True for Petastorm's own fields too, which a program may still hold."""
    return isinstance(value, tuple) and getattr(value, "_fields", None) == _Field._fields


def _identity(field: Any) -> tuple[Any, ...]:
    return field.name, field.numpy_dtype, field.shape, field.nullable


def _scalar_class(dtype: Any) -> Any:
    is_builtin = any(dtype is builtin for builtin in (bool, int, float, complex, str, bytes, object))
    return np.dtype(dtype).type if is_builtin or isinstance(dtype, np.dtype | str) else dtype


def _shape(name: str, shape: Any) -> tuple[int | None, ...]:
    if shape is None:
        return ()
    sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if not all(size is None or (isinstance(size, numbers.Integral) and int(size) >= -1) for size in sizes):
        raise ValueError(
            f"The shape of field {name!r} must be a tuple of sizes, with None for a size that varies, "
            f"but got {shape!r}."
        )
    return tuple(None if size is None or size == -1 else int(size) for size in sizes)
