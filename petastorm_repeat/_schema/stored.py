"""The schema and the indexes, as they are kept in `_common_metadata`."""

import pickle
from collections.abc import Mapping
from typing import Any

from petastorm_repeat._schema.indexers import RowGroupIndexerBase
from petastorm_repeat._schema.pickle_loader import load
from petastorm_repeat._schema.pickle_writer import dump
from petastorm_repeat._schema.unischema import Unischema
from petastorm_repeat.errors import PetastormMetadataError

UNISCHEMA_KEY = b"dataset-toolkit.unischema.v1"
ROW_GROUPS_PER_FILE_KEY = b"dataset-toolkit.num_row_groups_per_file.v1"
ROWGROUPS_INDEX_KEY = b"dataset-toolkit.rowgroups_index.v1"

SCHEMA_LIMITS = {"max_bytes": 16 * 2**20, "max_steps": 2_000_000}
# pyarrow reads no footer entry of more than 100 MB, and it repeats ours in base64.
INDEX_LIMITS = {"max_bytes": 64 * 2**20, "max_steps": 20_000_000}


class RefusedPickleError(PetastormMetadataError, pickle.UnpicklingError):
    """Stored metadata is damaged, too large, or names something unknown."""


def load_schema(data: bytes) -> Unischema:
    schema = load_value(data, "schema", SCHEMA_LIMITS)
    if not isinstance(schema, Unischema):
        raise RefusedPickleError(f"The stored schema is a {type(schema).__name__}, not a Unischema.")
    return schema


def load_indexes(data: bytes) -> dict[str, RowGroupIndexerBase]:
    indexes = load_value(data, "index", INDEX_LIMITS)
    if not isinstance(indexes, dict) or not all(
        isinstance(name, str) and isinstance(indexer, RowGroupIndexerBase)
        for name, indexer in indexes.items()
    ):
        raise RefusedPickleError("The stored index is not a dict of names to indexers. Build it again.")
    return indexes


def load_value(data: bytes, what: str, limits: Mapping[str, int]) -> Any:
    try:
        return load(data, **limits)
    except ValueError as error:
        raise RefusedPickleError(f"The stored {what} cannot be loaded: {str(error)[:500]}.") from error
    except (LookupError, TypeError, AttributeError, ArithmeticError, SyntaxError, Warning) as error:
        reason = f"{type(error).__name__}: {str(error)[:200]}"
        raise RefusedPickleError(f"The stored {what} is damaged ({reason}). Write it again.") from error


def dump_schema(schema: Unischema) -> bytes:
    """Bytes that both this package and Petastorm load. What could not be loaded again is refused now."""
    if not isinstance(schema, Unischema):
        raise ValueError(f"The schema must be a petastorm_repeat Unischema, but got {type(schema)}.")
    data = dump(schema)
    load_schema(data)
    return data


def dump_indexes(indexes: Mapping[str, RowGroupIndexerBase]) -> bytes:
    data = dump(dict(indexes))
    load_indexes(data)
    return data
