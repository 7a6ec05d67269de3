"""deltalake has a client of its own. This gives each client the other's settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from petastorm_repeat._sources.stores.access import Store
from petastorm_repeat._sources.stores.file_bytes import in_words
from petastorm_repeat._sources.stores.fsspec_stores import fsspec_behind
from petastorm_repeat._sources.stores.s3 import S3_SCHEMES, s3_settings
from petastorm_repeat._sources.stores.urls import parse_url, resolve
from petastorm_repeat._sources.tables.libraries import DELTA, imported_for

# For each of pyarrow's names, deltalake's less their "aws_". The first one wins.
_S3_NAMES = {
    "access_key": ("access_key_id",),
    "secret_key": ("secret_access_key",),
    "session_token": ("session_token", "token"),
    "region": ("region", "default_region"),
    "endpoint_override": ("endpoint_url", "endpoint_url_s3", "endpoint"),
    "role_arn": ("iam_role_arn", "s3_assume_role_arn"),
    "session_name": ("iam_role_session_name", "s3_role_session_name"),
}
_TRUE = ("1", "true", "on", "yes", "y")


@dataclass(frozen=True)
class DeltaVersion:
    """Stands for a DeltaTable, which cannot be pickled and moves on when it is written to."""

    url: str
    options: dict[str, str] | None = field(repr=False)  # the DeltaTable's, if there was one
    number: int
    store: Store | None = field(default=None, repr=False, compare=False)
    beyond_deltalake: str | None = None  # what the table has that deltalake refuses, misreads or hangs on
    since: int | None = None  # It stands only for the rows that were appended after this version.

    @classmethod
    def of(cls, table: Any) -> DeltaVersion:
        url = unquote(table.table_uri).removeprefix("file://").rstrip("/")
        return cls(url, table._storage_options, table.version())  # noqa: SLF001  Nothing public tells them.

    def open(self) -> Any:
        """This version as a DeltaTable, for a reading that shares no code with ours."""
        deltalake, url, options = imported_for(DELTA, "deltalake"), self.url, self.options
        if self.beyond_deltalake:
            raise self._refusal(f"it has {self.beyond_deltalake}")
        if self.store is not None and (options is None or self.store.is_local or self.store.can_renew):
            url, options = _url_and_options(url, self.store)
        try:
            return deltalake.DeltaTable(url, self.number, options)
        except deltalake.exceptions.DeltaError as error:
            raise self._refusal(in_words(error)[:200]) from error

    def _refusal(self, why: str) -> ValueError:
        return ValueError(
            f"The rows that the Delta table {self.url} should have are taken from deltalake, which cannot "
            f"read it: {why}. Pass the expected keys instead."
        )


def _url_and_options(url: str, store: Store) -> tuple[str, dict[str, str] | None]:
    """The URL and the options by which deltalake reaches the folder that `url` names in this store."""
    path = resolve(url, filesystem=store.filesystem)[1]
    store.infos([f"{path}/_delta_log"])  # That replaces keys which have expired.
    filesystem = store.filesystem
    if store.is_local:
        return Path(path).as_uri(), None
    if (ours := s3_settings(filesystem)) is not None:
        options = {f"aws_{theirs[0]}": ours[name] for name, theirs in _S3_NAMES.items() if ours.get(name)}
        if endpoint := options.get("aws_endpoint_url"):
            endpoint = endpoint if "://" in endpoint else f"{ours.get('scheme') or 'https'}://{endpoint}"
            options |= {"aws_endpoint_url": endpoint, "aws_allow_http": str(endpoint[:5] == "http:").lower()}
        return f"s3://{path}", options | ({"aws_skip_signature": "true"} if ours.get("anonymous") else {})
    if not parse_url(url).scheme:
        raise ValueError(
            f"deltalake cannot read {url} through a {type(filesystem).__name__}. Pass the table's URL with "
            "its scheme, or a deltalake.DeltaTable."
        )
    given = getattr(fsspec_behind(filesystem), "storage_options", {})
    return url, {name: value for name, value in given.items() if isinstance(value, str)}


def our_options(url: str, options: Mapping[str, str]) -> dict[str, Any]:
    """The storage_options for a table that deltalake opens with these."""
    if (parsed := parse_url(url)).scheme not in S3_SCHEMES:
        return {}
    theirs = {name.lower().removeprefix("aws_"): value for name, value in options.items()}
    ours: dict[str, Any] = {
        name: theirs[key] for name, keys in _S3_NAMES.items() for key in reversed(keys) if key in theirs
    }
    if theirs.get("skip_signature", "").lower() in _TRUE:
        ours["anonymous"] = True
    if "proxy_url" in theirs:
        ours["proxy_options"] = theirs["proxy_url"]
    is_virtual = theirs.get("virtual_hosted_style_request", "").lower() in _TRUE
    if (is_virtual or theirs.get("s3_addressing_style") == "virtual") and "endpoint_override" in ours:
        # deltalake's endpoint then starts with the bucket, which pyarrow adds itself.
        ours["endpoint_override"] = ours["endpoint_override"].replace(f"://{parsed.host}.", "://", 1)
        ours["force_virtual_addressing"] = True
    return ours
