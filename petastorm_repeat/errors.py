"""The exceptions and the warning of this package. Every layer may import this module; it imports none."""


class NoDataAvailableError(Exception):
    """There are too few rows to give every shard one."""


class DecodeFieldError(RuntimeError):
    """A stored value cannot be decoded as its field."""


class DataReadError(OSError):
    """A data file cannot be read, or is no longer the file that was listed."""


class PetastormMetadataError(Exception):
    """A dataset's stored schema or index is missing or cannot be used."""


class PetastormMetadataGenerationError(Exception):
    """A dataset's metadata could not be written."""


class TooManyBadRowsError(ValueError):
    """More rows could not be decoded or transformed than `max_bad_rows` allows."""


class PetastormWarning(UserWarning):
    """The category of every warning of this package, by which a filter can silence them or raise them."""
