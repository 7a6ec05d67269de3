"""deltalake reads the log with a client of its own. This gives each client the other's settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyarrow.fs as pafs

from petastorm_repeat._sources.parquet.fsspec_stores import fsspec_behind
from petastorm_repeat._sources.parquet.s3 import S3_SCHEMES, s3_settings
from petastorm_repeat._sources.parquet.urls import parse_url, resolve

# From deltalake's names, less their "aws_", to pyarrow's.
_S3_NAMES = {
    "access_key_id": "access_key",
    "secret_access_key": "secret_key",
    "session_token": "session_token",
    "region": "region",
    "endpoint_url": "endpoint_override",
}


def url_and_options(url: str, filesystem: pafs.FileSystem) -> tuple[str, dict[str, str] | None]:
    """By which deltalake reaches the folder that `url` names on this file system."""
    path = resolve(url, filesystem=filesystem)[1]
    if isinstance(filesystem, pafs.LocalFileSystem):
        return path, None
    if (ours := s3_settings(filesystem)) is not None:
        options = {f"aws_{theirs}": ours[name] for theirs, name in _S3_NAMES.items() if ours.get(name)}
        if endpoint := options.get("aws_endpoint_url"):
            endpoint = endpoint if "://" in endpoint else f"{ours.get('scheme') or 'https'}://{endpoint}"
            options |= {"aws_endpoint_url": endpoint, "aws_allow_http": str(endpoint[:5] == "http:").lower()}
        return f"s3://{path}", options | ({"aws_skip_signature": "true"} if ours.get("anonymous") else {})
    if not parse_url(url).scheme:
        raise ValueError(
            f"deltalake cannot read the log of {url} through a {type(filesystem).__name__}. Pass the table's "
            "URL with its scheme, or a deltalake.DeltaTable."
        )
    given = getattr(fsspec_behind(filesystem), "storage_options", {})
    return url, {name: value for name, value in given.items() if isinstance(value, str)}


def our_options(url: str, options: Mapping[str, str]) -> dict[str, Any]:
    """The storage_options for the data files of a table that deltalake opens with these."""
    if parse_url(url).scheme not in S3_SCHEMES:
        return {}
    theirs = {name.lower().removeprefix("aws_"): value for name, value in options.items()}
    ours: dict[str, Any] = {
        name: theirs[key]
        for key, name in {"endpoint": "endpoint_override", **_S3_NAMES}.items()
        if key in theirs
    }
    return ours | ({"anonymous": True} if theirs.get("skip_signature", "").lower() == "true" else {})
