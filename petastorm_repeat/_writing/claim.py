"""Lets one writer at a time change a folder, on stores that have no locks.

A writer puts a file in the folder and then looks for others'. Of two that do so at once, at least one sees
the other and steps back. The holder keeps making its file longer, so the file of a killed writer is known by
its silence, and no two machines' clocks are compared.
"""

from __future__ import annotations

import contextlib
import itertools
import posixpath
import random
import threading
import time
import uuid
from collections.abc import Iterator

import pyarrow.fs as pafs

from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._writing.files import delete_if_present, naming, vanished, write_file

BEAT_SECONDS = 2.0  # GCS allows one write to an object in a second.
SILENT_SECONDS = 20.0
_PREFIX = "_committing-"
_jitter = random.SystemRandom()


def other_writer(root: str) -> FileExistsError:
    return FileExistsError(
        f"Another writer was writing to {root} at the same time, so nothing of this write was kept. "
        "Give each writer its own folder, or write again when the other has finished."
    )


@contextlib.contextmanager
def claimed(filesystem: pafs.FileSystem, root: str) -> Iterator[None]:
    path, done = posixpath.join(root, _PREFIX + uuid.uuid4().hex), threading.Event()

    def beat() -> None:
        for size in itertools.count(1):
            if done.wait(BEAT_SECONDS):
                return
            with contextlib.suppress(Exception):  # The next beat may get through.
                write_file(filesystem, path, b"." * size)

    heart = threading.Thread(target=beat, name="petastorm-repeat-claim", daemon=True)
    try:
        _acquire(filesystem, root, path)
        heart.start()
        yield
    finally:
        done.set()
        if heart.is_alive():
            heart.join()
        with contextlib.suppress(OSError):  # If it stays, it only delays the next writer.
            delete_if_present(filesystem, path)


def _acquire(filesystem: pafs.FileSystem, root: str, path: str) -> None:
    store = Store(filesystem)
    watched: dict[str, tuple[int, float]] = {}  # Each rival's size when it was first seen, and that time.
    while True:
        if not (rivals := _rivals(store, root, path)):
            with naming(path):
                write_file(filesystem, path, b"")
            if not (rivals := _rivals(store, root, path)):
                return
            delete_if_present(filesystem, path)
        now = time.monotonic()
        watched = {rival: watched.get(rival, (size, now)) for rival, size in rivals.items()}
        for rival, (size, since) in watched.items():
            if rivals[rival] != size:
                raise other_writer(root)
            if now - since >= SILENT_SECONDS:
                with contextlib.suppress(FileNotFoundError):
                    filesystem.delete_file(rival)
        time.sleep(_jitter.uniform(0, BEAT_SECONDS / 4))


def _rivals(store: Store, root: str, own: str) -> dict[str, int]:
    store.forget_listings()
    while True:
        with contextlib.suppress(FileNotFoundError):  # The claim's holder moved a file during the listing.
            entries = store.entries(root, recursive=False)
            break
    if entries is None:
        raise vanished(root)
    return {
        entry.path: entry.size
        for entry in entries
        if entry.base_name.startswith(_PREFIX) and entry.base_name != posixpath.basename(own)
    }
