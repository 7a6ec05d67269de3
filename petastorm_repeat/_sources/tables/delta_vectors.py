"""Delta's deletion vectors: bitmaps of the deleted positions, in the log or in files of their own."""

from __future__ import annotations

import base64
import struct
import uuid
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.file_bytes import in_words, unreachable
from petastorm_repeat._sources.tables.libraries import DELTA, imported_for
from petastorm_repeat._sources.tables.snapshot import VACUUMED
from petastorm_repeat.errors import DataReadError

_MAGIC = struct.pack("<I", 1681511377)
_Z85_TO_BASE85 = bytes.maketrans(
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~",
)
_UUID_CHARACTERS = 20


@dataclass(frozen=True)
class Vector:
    """A deletion vector. Its length is the number of deleted rows, which the log tells."""

    cardinality: int
    size: int
    inline: bytes = b""
    path: str | None = None
    offset: int = 0

    @classmethod
    def of(cls, described: Mapping[str, Any], root: str, locate: Callable[[str], str]) -> Vector:
        """`locate` gives the path for a URI in the log."""
        kind, text = described["storageType"], described["pathOrInlineDv"]
        cardinality, size = int(described["cardinality"]), int(described["sizeInBytes"])
        if min(cardinality, size) < 0:
            raise ValueError(f"a deletion vector is described as {described}")
        if kind == "i":
            return cls(cardinality, size, _decoded(text)[:size])
        if kind == "u":
            folder, name = text[:-_UUID_CHARACTERS], uuid.UUID(bytes=_decoded(text[-_UUID_CHARACTERS:]))
            path = f"{root}/{folder}{'/' * bool(folder)}deletion_vector_{name}.bin"
        elif kind == "p":
            path = locate(text)
        else:
            raise ValueError(f"a deletion vector has the unknown storageType {kind!r}")
        # The file's first byte is its version, so no vector starts there.
        return cls(cardinality, size, path=path, offset=described.get("offset") or 1)

    def __len__(self) -> int:
        return self.cardinality

    def read(self, store: Store, data_file: str) -> np.ndarray:
        bitmaps = imported_for(DELTA, "pyroaring")
        try:
            data = self.inline if self.path is None else self._fetch(store, self.path)
            if not data.startswith(_MAGIC):
                raise ValueError("it has an unknown format")
            if len(positions := bitmaps.BitMap64.deserialize(data[len(_MAGIC) :])) != self.cardinality:
                raise ValueError(f"it deletes {len(positions)} rows, but the log says {self.cardinality}")
        except ValueError as error:
            raise DataReadError(
                f"The deletion vector of {data_file}, in {self.path or 'the log'}, is damaged: "
                f"{in_words(error)}. Restore it, or open another table_version."
            ) from error
        return np.asarray(positions.to_array(), np.uint64).view(np.int64)

    def _fetch(self, store: Store, path: str) -> bytes:
        try:
            framed = store.read(path, self.offset, self.offset + self.size + 8).to_pybytes()
        except FileNotFoundError as error:
            raise DataReadError(f"The deletion vector {path} is missing. {VACUUMED}") from error
        except (DataReadError, ValueError):
            raise
        except Exception as error:  # Each client has errors of its own.
            raise unreachable(path, error) from error
        data = framed[4:-4]
        if framed[:4] + framed[-4:] != struct.pack(">II", self.size, zlib.crc32(data)):
            raise ValueError("its size or its checksum is wrong")
        return data


def _decoded(z85: str) -> bytes:
    return base64.b85decode(z85.encode().translate(_Z85_TO_BASE85))
