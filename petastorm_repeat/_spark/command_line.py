"""What the console scripts share."""

import contextlib
from collections.abc import Iterator

from petastorm_repeat.errors import PetastormMetadataError, PetastormMetadataGenerationError

HDFS_DRIVER_HELP = "accepted for compatibility; HDFS is always reached through libhdfs"


@contextlib.contextmanager
def errors_as_messages() -> Iterator[None]:
    """Our errors name their remedy, and a traceback would only bury it."""
    try:
        yield
    except (OSError, ValueError, PetastormMetadataError, PetastormMetadataGenerationError) as error:
        raise SystemExit(f"error: {error}") from error
