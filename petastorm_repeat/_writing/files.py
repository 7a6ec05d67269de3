"""Small file operations on any filesystem."""

import contextlib
import os
import posixpath
import uuid
from collections.abc import Iterator

import pyarrow.fs as pafs


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Arrow's own message for a full disk does not say which file it was writing."""
    try:
        yield
    except OSError as error:
        message = f"Cannot write {path}: {error}. Check the free space and the permissions, then try again."
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from error


def write_file(filesystem: pafs.FileSystem, path: str, data: bytes) -> None:
    with filesystem.open_output_stream(path, compression=None) as stream:
        stream.write(data)
    flush_to_disk(filesystem, path)


def replace_file(filesystem: pafs.FileSystem, path: str, data: bytes) -> None:
    """Whenever this stops, the path holds the old bytes or the new ones."""
    folder, name = posixpath.split(path)
    temporary = posixpath.join(folder, f"_temporary-{uuid.uuid4().hex}")
    try:
        with naming(path):
            write_file(filesystem, temporary, data)
            # Hadoop refuses a file that does not match the checksum beside it.
            delete_if_present(filesystem, posixpath.join(folder, f".{name}.crc"))
            filesystem.move(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            delete_if_present(filesystem, temporary)
        raise


def flush_to_disk(filesystem: pafs.FileSystem, path: str) -> None:
    """Without this, a power cut can keep a rename and lose the bytes."""
    if isinstance(filesystem, pafs.LocalFileSystem):
        with open(path, "ab") as file:
            os.fsync(file.fileno())


def delete_if_present(filesystem: pafs.FileSystem, path: str) -> None:
    kind = filesystem.get_file_info(path).type
    if kind == pafs.FileType.Directory:
        filesystem.delete_dir(path)
    elif kind != pafs.FileType.NotFound:
        filesystem.delete_file(path)
