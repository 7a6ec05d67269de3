"""Files beside the data that are plainly something else, such as a README."""

from __future__ import annotations

import re
from collections.abc import Sequence

import pyarrow.fs as pafs

from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.retries import in_parallel

# A list of what is not data, since Hive and others give their Parquet files no extension.
_SIDE_NAME = re.compile(
    r"(readme|licen[sc]e|notice|copying|changelog|manifest|success|(md5|sha\d+)sums|thumbs\.db)"
    r"|.+\.(md|rst|txt|log|html?|pdf|jsonl?|ya?ml|toml|xml|ini|cfg|conf|[ct]sv|avsc|pbtxt|lock|md5|sha\d+"
    r"|py|ipynb|sh|sql|png|jpe?g|gif|svg|pkl|npy|npz)",
    re.IGNORECASE,
)
_MAGIC = (b"PAR1", b"PARE")


def has_side_name(name: str) -> bool:
    return _SIDE_NAME.fullmatch(name) is not None


def side_files(store: Store, files: Sequence[pafs.FileInfo]) -> list[str]:
    """Only a file with such a name is opened. It counts as data if either end of it is Parquet's."""
    named = [file for file in files if file.size and has_side_name(file.base_name)]
    verdicts = in_parallel(lambda file: _has_parquet_end(store, file), named, store.threads)
    return [file.path for file, is_parquet in zip(named, verdicts, strict=True) if not is_parquet]


def _has_parquet_end(store: Store, file: pafs.FileInfo) -> bool:
    head = store.read(file.path, 0, min(file.size, 4)).to_pybytes()
    if any(magic.startswith(head) for magic in _MAGIC):
        return True
    return file.size > 4 and store.read(file.path, file.size - 4, file.size).to_pybytes() in _MAGIC
