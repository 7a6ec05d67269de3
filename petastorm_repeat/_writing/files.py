"""Small file operations on any filesystem."""

import contextlib
import os
import posixpath
import uuid
from collections.abc import Iterator

import pyarrow.fs as pafs

from petastorm_repeat._sources.stores.retries import is_refusal


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Arrow's own message for a full disk does not say which file it was writing."""
    try:
        yield
    except OSError as error:
        message = f"Cannot write {path}: {error}. Check the free space and the permissions, then try again."
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from error


def vanished(folder: str) -> OSError:
    return OSError(
        f"{folder}, or a folder in it, was removed while a dataset was written there. Write again."
    )


def make_folder(filesystem: pafs.FileSystem, path: str) -> None:
    try:
        filesystem.create_dir(path)
    except Exception as error:
        # An object store needs no folders, and its client asks for the bucket and every folder above,
        # where the credentials may not reach. If the folder is needed, writing into it fails next.
        if isinstance(filesystem, pafs.LocalFileSystem) or not is_refusal(error):
            raise


def write_file(filesystem: pafs.FileSystem, path: str, data: bytes) -> None:
    with filesystem.open_output_stream(path, compression=None) as stream:
        stream.write(data)
    flush_to_disk(filesystem, path)


def replace_file(filesystem: pafs.FileSystem, path: str, data: bytes) -> None:
    """Whenever this stops, the old bytes or the new ones are left."""
    folder, name = posixpath.split(path)
    temporary = posixpath.join(folder, f"_temporary-{uuid.uuid4().hex}")
    is_replacing = False
    try:
        with naming(path):
            write_file(filesystem, temporary, data)
            # Hadoop refuses a file that does not match the checksum beside it.
            delete_if_present(filesystem, posixpath.join(folder, f".{name}.crc"))
            is_replacing = filesystem.get_file_info(path).is_file
            filesystem.move(temporary, path)
    except BaseException as error:
        # On HDFS, a move deletes its target first.
        if is_replacing and not _is_surely_there(filesystem, path):
            if isinstance(error, OSError):
                raise OSError(f"{error} If {name} is gone, rename {temporary} to it.") from error
            raise
        with contextlib.suppress(OSError):
            delete_if_present(filesystem, temporary)
        raise


def _is_surely_there(filesystem: pafs.FileSystem, path: str) -> bool:
    try:
        return filesystem.get_file_info(path).is_file
    except OSError:
        return False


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
