"""pyarrow's S3 client, from the s3fs options that Petastorm's users pass."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Mapping
from typing import Any

import pyarrow.fs as pafs

from petastorm_repeat._sources.stores.fsspec_stores import fsspec_behind, protocols

S3_SCHEMES = ("s3", "s3a", "s3n")

_ARROW_OPTIONS = (
    *("access_key", "secret_key", "session_token", "anonymous", "region", "scheme", "endpoint_override"),
    *("request_timeout", "connect_timeout", "role_arn", "session_name", "external_id", "proxy_options"),
    *("retry_strategy", "force_virtual_addressing", "tls_ca_file_path", "allow_bucket_creation"),
)
_ARROW_NAMES = {
    **{name: name for name in _ARROW_OPTIONS},
    "key": "access_key",
    "username": "access_key",
    "secret": "secret_key",
    "password": "secret_key",
    "token": "session_token",
    "anon": "anonymous",
    "endpoint_url": "endpoint_override",
    "use_ssl": "use_ssl",
    "client_kwargs.aws_access_key_id": "access_key",
    "client_kwargs.aws_secret_access_key": "secret_key",
    "client_kwargs.aws_session_token": "session_token",
    "client_kwargs.endpoint_url": "endpoint_override",
    "client_kwargs.region_name": "region",
    "client_kwargs.use_ssl": "use_ssl",
    "config_kwargs.region_name": "region",
    "config_kwargs.connect_timeout": "connect_timeout",
    "config_kwargs.read_timeout": "request_timeout",
}
_CREDENTIALS = {"access_key", "secret_key", "session_token", "anonymous", "role_arn"}


def s3_filesystem(bucket: str, options: Mapping[str, Any]) -> Any:
    """pyarrow's client where it has an equivalent for every option, else s3fs."""
    flat, configured = _flatten(options), _flatten(_fsspec_settings())
    foreign = [name for name in flat if name not in _ARROW_NAMES]
    has_s3fs = importlib.util.find_spec("s3fs") is not None
    if not foreign and not (has_s3fs and configured.keys() - _ARROW_NAMES.keys()):
        return pafs.S3FileSystem(**_arrow_options(bucket, _with_defaults(flat, configured)))
    if not has_s3fs:
        raise ValueError(
            f"The built-in S3 client does not know the storage_options {foreign}. Remove them, or "
            "`pip install s3fs`, which is then given all the options."
        )
    import fsspec

    return fsspec.filesystem("s3", **options)


def s3_settings(filesystem: Any) -> dict[str, Any] | None:
    """The endpoint and keys of either client, by pyarrow's names. None for any other file system."""
    if isinstance(filesystem, pafs.S3FileSystem):
        return filesystem.__reduce__()[1][0]  # Nothing else shows them.
    if (wrapped := fsspec_behind(filesystem)) is None or "s3" not in protocols(wrapped):
        return None
    flat = _flatten(wrapped.storage_options)
    return {_ARROW_NAMES[name]: value for name, value in flat.items() if name in _ARROW_NAMES}


def without_retries(filesystem: pafs.FileSystem) -> pafs.FileSystem:
    """A copy of pyarrow's S3 client, whose own retries nothing can stop. Any other client as it is."""
    if type(filesystem) is not pafs.S3FileSystem:
        return filesystem
    once = pafs.AwsStandardS3RetryStrategy(max_attempts=1)
    return pafs.S3FileSystem(**filesystem.__reduce__()[1][0], retry_strategy=once)


def _fsspec_settings() -> dict[str, Any]:
    """What s3fs takes from fsspec's configuration files, and from variables like FSSPEC_S3_ENDPOINT_URL."""
    from fsspec.config import conf

    return {**conf.get("s3", {}), **conf.get("s3a", {})}


def _with_defaults(flat: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    given = {_ARROW_NAMES[name] for name in flat}
    if given & _CREDENTIALS:  # They come as a set, from one place.
        given |= _CREDENTIALS
    usable = _ARROW_NAMES.keys() & defaults.keys()
    return {**{name: defaults[name] for name in sorted(usable) if _ARROW_NAMES[name] not in given}, **flat}


def _flatten(options: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in options.items():
        if name in ("client_kwargs", "config_kwargs") and isinstance(value, Mapping):
            flat.update({f"{name}.{inner}": setting for inner, setting in value.items()})
        else:
            flat[name] = value
    return {name: value for name, value in flat.items() if value is not None}


def _arrow_options(bucket: str, flat: Mapping[str, Any]) -> dict[str, Any]:
    options = {_ARROW_NAMES[name]: value for name, value in flat.items()}
    if not options.pop("use_ssl", True):
        options.setdefault("scheme", "http")
    endpoint = options.get("endpoint_override") or _environment("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
    if endpoint:
        scheme, _, address = endpoint.rpartition("://")
        options["endpoint_override"] = address.rstrip("/")
        if scheme:
            options["scheme"] = scheme
        options.setdefault("region", _environment("AWS_REGION", "AWS_DEFAULT_REGION") or "us-east-1")
    elif "region" not in options:
        # Unlike s3fs, pyarrow does not follow a redirect to the bucket's region. If the lookup fails,
        # the configured region is tried, and the listing reports what is wrong.
        with contextlib.suppress(OSError):
            options["region"] = pafs.resolve_s3_region(bucket)
    return options


def _environment(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
