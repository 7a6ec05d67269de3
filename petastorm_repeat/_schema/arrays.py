"""Arrays stored as `.npy` and `.npz` bytes. Nothing here unpickles, or allocates on a header's word."""

import functools
import io
import math
import zipfile
from typing import Any

import numpy as np

MAX_HEADER_BYTES = 10_000
MAX_INFLATED_BYTES = 2**31


def encode_npy(array: np.ndarray) -> bytearray:
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return bytearray(stream.getbuffer())


def encode_npz(array: np.ndarray) -> bytearray:
    if array.nbytes + MAX_HEADER_BYTES > MAX_INFLATED_BYTES:
        raise ValueError(f"A compressed array may hold {MAX_INFLATED_BYTES} bytes, but got {array.nbytes}.")
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        # The default date of ZipInfo is fixed, so equal arrays give equal bytes.
        archive.writestr(zipfile.ZipInfo("arr.npy"), encode_npy(array), zipfile.ZIP_DEFLATED)
    return bytearray(stream.getbuffer())


def decode_npy(data: Any) -> np.ndarray:
    """A writable array that shares no memory with `data`."""
    view = memoryview(data).cast("B")
    if len(view) < 10 or view[:6] != b"\x93NUMPY":
        raise ValueError(f"The cell is not a .npy array: it starts with {bytes(view[:10])!r}.")
    text_start = 10 if view[6] == 1 else 12
    start = text_start + int.from_bytes(view[8:text_start], "little")
    if start > MAX_HEADER_BYTES:
        raise ValueError(f"A .npy header may have {MAX_HEADER_BYTES} bytes, but this one claims {start}.")
    shape, is_fortran, dtype = _parse_header(bytes(view[:start]))
    count = math.prod(shape)
    if count * dtype.itemsize != len(view) - start:
        raise ValueError(
            f"The .npy cell declares {dtype} of shape {shape}, but holds {len(view) - start} bytes of values."
        )
    values = np.frombuffer(view, dtype, count, start)
    return values.reshape(shape, order="F" if is_fortran else "C").copy()


def decode_npz(data: Any) -> np.ndarray:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            member = archive.getinfo("arr.npy")
            # zipfile puts no bound on what one read of the other methods inflates.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("NumPy does not write this compression method")
            if member.file_size > MAX_INFLATED_BYTES:
                raise ValueError(f"it inflates to {member.file_size} bytes, past {MAX_INFLATED_BYTES}")
            with archive.open(member) as stream:
                inflated = stream.read(member.file_size)
    except Exception as error:  # zipfile and zlib raise many types for damaged input.
        raise ValueError(f"The cell is not a .npz archive of one array named 'arr': {error}.") from error
    return decode_npy(inflated)


@functools.lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    # A type such as "M8[s/0]" makes NumPy divide by zero, which ends the process. An escape could hide one.
    text = header[10 if header[6] == 1 else 12 :]
    if b"/" in text or b"\\" in text:
        raise ValueError("The .npy header has a slash or a backslash, which no plain type needs.")
    stream = io.BytesIO(header)
    try:
        major, _ = np.lib.format.read_magic(stream)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
    except Exception as error:  # The header is Python source, and its parser raises many types.
        raise ValueError(f"The .npy header is damaged: {error}") from error
    if dtype.hasobject:
        raise ValueError("The cell holds pickled Python objects, which are never loaded. Store plain values.")
    if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ValueError(f"The .npy header has the impossible shape {shape}.")
    return shape, is_fortran, dtype
