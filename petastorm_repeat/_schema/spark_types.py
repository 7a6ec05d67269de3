"""Spark's column types as plain values, so that a schema needs no pyspark until Spark is used."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

_SIMPLE_ARROW_TYPES = {
    "BinaryType": pa.binary(),
    "BooleanType": pa.bool_(),
    "ByteType": pa.int8(),
    "DateType": pa.date32(),
    "DoubleType": pa.float64(),
    "FloatType": pa.float32(),
    "IntegerType": pa.int32(),
    "LongType": pa.int64(),
    "NullType": pa.null(),
    "ShortType": pa.int16(),
    "StringType": pa.string(),
    "TimestampNTZType": pa.timestamp("us"),
    "TimestampType": pa.timestamp("us", "UTC"),
}

# Each class's constructor arguments, which are also its attributes.
PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_SIMPLE_ARROW_TYPES, ()),
    "ArrayType": ("elementType", "containsNull"),
    "CharType": ("length",),
    "DayTimeIntervalType": ("startField", "endField"),
    "DecimalType": ("precision", "scale"),
    "MapType": ("keyType", "valueType", "valueContainsNull"),
    "VarcharType": ("length",),
}

_SQL_NAMES = {
    **{name.removesuffix("Type").lower(): name for name in _SIMPLE_ARROW_TYPES},
    "bigint": "LongType",
    "int": "IntegerType",
    "smallint": "ShortType",
    "timestamp_ntz": "TimestampNTZType",
    "tinyint": "ByteType",
}


@dataclass(frozen=True)
class SparkType:
    name: str
    arguments: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        kinds = [SparkType if name.endswith("Type") else int for name in PARAMETERS[self.name]]
        if len(kinds) != len(self.arguments) or not all(map(isinstance, self.arguments, kinds)):
            raise ValueError(f"{self.name} takes {PARAMETERS[self.name]}, but got {self.arguments!r}.")

    @classmethod
    def of(cls, value: Any) -> SparkType:
        """From a pyspark type, or from its name in Spark SQL."""
        if isinstance(value, SparkType):
            return value
        if isinstance(value, str):
            if decimal := re.fullmatch(r"decimal\((\d+), *(\d+)\)", value.lower()):
                return cls("DecimalType", tuple(map(int, decimal.groups())))
            if value.lower() in _SQL_NAMES:
                return cls(_SQL_NAMES[value.lower()])
        elif type(value).__module__.startswith("pyspark.") and type(value).__name__ in PARAMETERS:
            return cls.from_attributes(type(value).__name__, vars(value))
        raise ValueError(
            "A Spark type must be an instance such as IntegerType(), or a name such as 'int', 'bigint', "
            f"'float', 'double', 'boolean', 'string', 'binary' or 'decimal(10,2)', but got {value!r}."
        )

    @classmethod
    def from_attributes(cls, name: str, attributes: Mapping[str, Any]) -> SparkType:
        arguments = (cls.of(attributes[p]) if p.endswith("Type") else attributes[p] for p in PARAMETERS[name])
        return cls(name, tuple(arguments))

    def to_pyspark(self) -> Any:
        from pyspark.sql import types

        arguments = (item.to_pyspark() if isinstance(item, SparkType) else item for item in self.arguments)
        return getattr(types, self.name)(*arguments)

    def to_arrow(self) -> pa.DataType:
        if self.name in _SIMPLE_ARROW_TYPES:
            return _SIMPLE_ARROW_TYPES[self.name]
        if self.name == "DecimalType":
            return pa.decimal128(*self.arguments)
        if self.name == "ArrayType":
            return pa.list_(self.arguments[0].to_arrow())
        if self.name == "MapType":
            return pa.map_(self.arguments[0].to_arrow(), self.arguments[1].to_arrow())
        return pa.duration("us") if self.name == "DayTimeIntervalType" else pa.string()

    def __str__(self) -> str:
        return f"{self.name}({','.join(map(str, self.arguments))})"
