"""One small column of every Arrow type, with the values that it must come back as."""

import datetime as dt
import math
from dataclasses import dataclass
from decimal import Context, Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


@dataclass(frozen=True)
class Case:
    """Three rows whose lists are of one length, and a value for `fill_nulls`."""

    array: pa.Array
    values: list
    fill: object
    filled: object  # what a null row reads as after the fill

    def with_null(self):
        """The same rows, the middle one null."""
        parts = [self.array[:1], pa.nulls(1, self.array.type), self.array[2:]]
        if isinstance(self.array.type, pa.BaseExtensionType):
            storage = [
                self.array.storage[:1],
                pa.nulls(1, self.array.type.storage_type),
                self.array.storage[2:],
            ]
            return pa.ExtensionArray.from_storage(self.array.type, pa.concat_arrays(storage))
        return pa.concat_arrays(parts)


def plain(value):
    """NumPy values as comparable Python ones. Times become ('M' or 'm', nanoseconds), without overflow."""
    if value is None or value is np.ma.masked:
        return None
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return value if value[0] in ("M", "m") else tuple(map(plain, value))
    if isinstance(value, list | np.ndarray):
        return [plain(part) for part in value]
    if isinstance(value, dt.datetime) and value.tzinfo is not None:
        value = value.astimezone(dt.timezone.utc).replace(tzinfo=None)
    if hasattr(value, "asm8"):
        value = value.asm8
    if isinstance(value, dt.date):
        value = np.datetime64(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        unit = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
        return value.dtype.kind, int(value.astype(np.int64)) * unit[np.datetime_data(value.dtype)[0]]
    if isinstance(value, str):
        return "".join(iter(value))
    if isinstance(value, bytes):
        return bytes(iter(value))
    value = value.item() if isinstance(value, np.generic) else value
    return "nan" if isinstance(value, float) and math.isnan(value) else value


def _case(kind, values, fill, filled=None):
    return Case(pa.array(values, kind), plain(values), fill, plain(fill if filled is None else filled))


def _integers(name):
    limits = np.iinfo(name)
    return _case(pa.type_for_alias(name), [int(limits.min), 1, int(limits.max)], 7)


def _floats(name):
    values = np.array([np.finfo(name).max, 0.1, np.nan], name)
    return Case(pa.array(values), plain(values), -1.5, -1.5)


def _times(kind, letter, nanoseconds, ticks):
    array = pa.array(ticks, f"int{kind.bit_width}").view(kind)
    return Case(array, [(letter, tick * nanoseconds) for tick in ticks], 0, (letter, 0))


def _spark_vectors():
    kind = pa.struct(
        {
            "type": pa.int8(),
            "size": pa.int32(),
            "indices": pa.list_(pa.int32()),
            "values": pa.list_(pa.float64()),
        }
    )
    rows = [(1, None, None, [1.0, 2.0, 3.0]), (0, 3, [], []), (0, 3, [0, 2], [4.0, 5.0])]
    return Case(pa.array(rows, kind), [[1, 2, 3], [0, 0, 0], [4, 0, 5]], [9, 9, 9], [9, 9, 9])


def _tensors():
    values = np.arange(18, dtype=np.float32).reshape(3, 2, 3)
    return Case(pa.FixedShapeTensorArray.from_numpy_ndarray(values), values.tolist(), 7, [[7] * 3] * 2)


_TEXT = ["naïve ✓", "", "None"]
_BYTES = [b"\x00\xff", b"", b"end\x00"]
_POINT = pa.struct({"x": pa.int64(), "tag": pa.string()})
_WIDE = Decimal("1234567890123456789012345678901234567890.123")
_UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}

CASES = {
    "bool": _case(pa.bool_(), [True, False, True], False),
    **{f"{sign}int{bits}": _integers(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{name: _floats(name) for name in ("float16", "float32", "float64")},
    "string": _case(pa.string(), _TEXT, "?"),
    "large_string": _case(pa.large_string(), _TEXT, "?"),
    "binary": _case(pa.binary(), _BYTES, b"?"),
    "large_binary": _case(pa.large_binary(), _BYTES, b"?"),
    "fixed_size_binary": _case(pa.binary(2), [b"ab", b"\x00\x00", b"c\x00"], b"??"),
    "dictionary": Case(pa.array(_TEXT).dictionary_encode(), _TEXT, "?", "?"),
    "decimal128": _case(
        pa.decimal128(9, 2), [Decimal("100.00"), Decimal("0.00"), Decimal("-1.25")], 0, Decimal(0)
    ),
    "decimal256": _case(pa.decimal256(50, 3), [_WIDE, Decimal(1), _WIDE.copy_negate()], Decimal("0.5")),
    "date32": _times(pa.date32(), "M", 86_400 * 10**9, [18_263, 0, -25_000]),
    "date64": _times(pa.date64(), "M", 10**6, [18_263 * 86_400_000, 0, -86_400_000]),
    "time32": _times(pa.time32("ms"), "m", 10**6, [1, 0, 86_399_999]),
    "time64": _times(pa.time64("ns"), "m", 1, [1, 0, 86_399_999_999_999]),
    **{
        f"timestamp[{unit}]": _times(pa.timestamp(unit), "M", step, [1_577_923_201, 0, -1])
        for unit, step in _UNITS.items()
    },
    "timestamp[us, tz]": _times(pa.timestamp("us", "Asia/Tokyo"), "M", 10**3, [1_577_923_200_000_001, 0, -1]),
    **{f"duration[{unit}]": _times(pa.duration(unit), "m", _UNITS[unit], [5, 0, -7]) for unit in ("s", "ns")},
    "list<int64>": _case(pa.list_(pa.int64()), [[2**53 + 1, 2], [3, 4], [5, 6]], [0, 0]),
    "large_list<bool>": _case(pa.large_list(pa.bool_()), [[True], [False], [True]], [False]),
    "list<string>": _case(pa.list_(pa.string()), [["a", ""], ["b", "c"], ["é", "None"]], ["?", "?"]),
    "list<dictionary>": _case(pa.list_(pa.dictionary(pa.int32(), pa.string())), [["a"], ["b"], ["a"]], ["?"]),
    "list<timestamp>": _case(
        pa.list_(pa.timestamp("ns")), [[np.datetime64(n, "ns")] for n in (1, 2, 3)], [np.datetime64(9, "ns")]
    ),
    "fixed_size_list<float32>": _case(pa.list_(pa.float32(), 2), [[1, 2], [3, 4], [5, 6]], 7, [7, 7]),
    "list<list<int32>>": _case(pa.list_(pa.list_(pa.int32())), [[[1, 2]], [[3, 4]], [[5, 6]]], [[0, 0]]),
    "struct": _case(_POINT, [{"x": n, "tag": "abc"[n]} for n in range(3)], {"x": -1, "tag": "?"}),
    "list<struct>": _case(
        pa.list_(_POINT), [[{"x": n, "tag": "t"}] for n in range(3)], [{"x": 9, "tag": ""}]
    ),
    "map": _case(pa.map_(pa.string(), pa.int32()), [[("a", 1), ("b", 2)], [("c", 3)], []], 0, []),
    "spark_vector": _spark_vectors(),
    "fixed_shape_tensor": _tensors(),
}
if hasattr(pa, "string_view"):
    CASES["string_view"] = _case(pa.string_view(), _TEXT, "?")
    CASES["binary_view"] = _case(pa.binary_view(), _BYTES, b"?")
    CASES["list_view<int32>"] = _case(pa.list_view(pa.int32()), [[1, 2], [3, 4], [5, 6]], [0, 0])
if hasattr(pa, "decimal64"):
    CASES["decimal64"] = _case(pa.decimal64(12, 2), [Decimal("1.50"), Decimal(2), Decimal(-3)], Decimal(0))
    CASES["uuid"] = _case(pa.uuid(), [bytes(16), b"a" * 16, b"\xff" * 16], b"?" * 16)


def as_tensor_values(value):
    """Plain values as a tensor holds them: text as bytes, times as nanoseconds, a struct's parts apart."""
    if isinstance(value, dict):
        return {key: as_tensor_values(part) for key, part in value.items()}
    if isinstance(value, tuple):
        is_time = value[0] in ("M", "m")
        return value[1] if is_time else as_tensor_values(dict(zip(("key", "value"), value, strict=True)))
    if isinstance(value, list):
        parts = [as_tensor_values(part) for part in value]
        keys = next((part for part in parts if isinstance(part, dict)), None)
        return parts if keys is None else {key: [part[key] if part else [] for part in parts] for key in keys}
    if isinstance(value, Decimal):
        value = str(value.normalize(Context(prec=100)))
    return value.encode() if isinstance(value, str) and value != "nan" else value


def tensor_values(tensor):
    """A tensor, a ragged tensor or a dict of them, eager or fetched from a session, as plain values."""
    if isinstance(tensor, dict):
        return {key: tensor_values(part) for key, part in tensor.items()}
    if hasattr(tensor, "to_list"):
        return plain(tensor.to_list())
    return plain(tensor.numpy() if hasattr(tensor, "numpy") else tensor)


def write_cases(folder, with_null=False):
    """One file with a column for each case, named after it."""
    arrays = {name: case.with_null() if with_null else case.array for name, case in CASES.items()}
    folder.mkdir(exist_ok=True)
    if not hasattr(pa, "string_view"):  # pyarrow 14 cannot write these.
        for name in ["float16", *(["fixed_size_list<float32>", "fixed_shape_tensor"] if with_null else [])]:
            del arrays[name]
    pq.write_table(pa.table(arrays), folder / "part.parquet")
    return str(folder)


def columns_of(elements, convert=plain):
    """Each field's values over all the rows or batches, in a list."""
    elements = [element if isinstance(element, dict) else element._asdict() for element in elements]
    return {name: [convert(element[name]) for element in elements] for name in elements[0]}
