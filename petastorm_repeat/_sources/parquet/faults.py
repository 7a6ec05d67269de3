"""Why a row group could not be read, in words that name the file and the remedy."""

from __future__ import annotations

from petastorm_repeat._sources.parquet.groups import GroupReader, UnfitValueError
from petastorm_repeat._sources.stores.file_bytes import DataFile, changed, in_words, unreachable
from petastorm_repeat._sources.stores.retries import Abandoned
from petastorm_repeat.errors import DataReadError


def explain(error: Exception, file: DataFile, place: str, reader: GroupReader | None) -> Exception:
    if isinstance(error, DataReadError | Abandoned):
        return error
    if isinstance(error, FileNotFoundError) or "NO_SUCH_KEY" in str(error):
        return changed(file, "removed")
    problem = in_words(error)
    if isinstance(error, MemoryError):
        return DataReadError(
            f"Cannot read {place}: out of memory ({problem}). Either the file is damaged, or fewer columns "
            "or smaller row groups are needed."
        )
    if reader is not None:
        # A file that was swapped looks damaged when it is read by its predecessor's footer.
        try:
            reader.source.check_unchanged()
        except (DataReadError, Abandoned) as cause:
            return cause
        except FileNotFoundError:
            return changed(file, "removed")
        except Exception:
            return unreachable(place, error)
    if isinstance(error, UnfitValueError):
        return DataReadError(f"Cannot read {place}: {error}")
    if reader is None or reader.source.fetch_failed:
        return unreachable(place, error)
    column = reader.damaged_column()
    subject = place if column is None else f"column {column!r} in {place}"
    return DataReadError(f"Cannot read {subject}: {problem}. The file is damaged: restore or rewrite it.")
