"""Connecting to HDFS, through pyarrow's libhdfs client."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from urllib.parse import ParseResult, urlparse

import pyarrow.fs as pafs


def hadoop_filesystem(url: ParseResult, **options: Any) -> pafs.FileSystem:
    """Port 0 makes libhdfs look the host up in Hadoop's configuration, as an HA name service needs."""
    # Not url.hostname: that is in lower case, and name services are not.
    name = url.netloc.rpartition("@")[2].partition(":")[0]
    host = f"{url.scheme}://{name}" if name else "default"
    options["user"] = options.get("user") or url.username
    try:
        return pafs.HadoopFileSystem(host, url.port or 0, **options)
    except OSError as error:
        raise OSError(
            f"Cannot connect to {url.geturl()!r}: {error}. HDFS needs Java and Hadoop's libhdfs: set "
            "JAVA_HOME, HADOOP_HOME and CLASSPATH (the output of `hadoop classpath --glob`)."
        ) from error


class HdfsConnector:
    """The two calls that `FilesystemResolver` makes on its `connector`."""

    @classmethod
    def hdfs_connect_namenode(
        cls, url: ParseResult, driver: str = "libhdfs3", user: str | None = None
    ) -> pafs.FileSystem:
        return hadoop_filesystem(url, user=user)

    @classmethod
    def connect_to_either_namenode(
        cls, list_of_namenodes: Sequence[str], user: str | None = None
    ) -> pafs.FileSystem:
        failures = []
        for address in list_of_namenodes:
            try:
                filesystem = cls.hdfs_connect_namenode(urlparse(f"hdfs://{address}"), user=user)
                filesystem.get_file_info("/")  # a standby node accepts connections, but no requests
                return filesystem
            except OSError as error:
                failures.append(f"{address}: {error}")
        raise OSError(f"No name node answers. {' '.join(failures)}")


def connect_by_configuration(
    url: str, configuration: Any, connector: Any, driver: str, user: str | None
) -> Callable[[], Any]:
    """A function that connects, and holds nothing of `configuration`, which may live in a JVM."""
    parsed = urlparse(url)
    if configuration is not None:
        if not parsed.netloc:
            parsed = urlparse(configuration.get("fs.defaultFS") or url)
        if nodes := configuration.get(f"dfs.ha.namenodes.{parsed.netloc}"):
            keys = [f"dfs.namenode.rpc-address.{parsed.netloc}.{node.strip()}" for node in nodes.split(",")]
            if missing := [key for key in keys if not configuration.get(key)]:
                raise RuntimeError(f"Hadoop's configuration has no {missing[0]}. Add it to hdfs-site.xml.")
            return partial(
                connector.connect_to_either_namenode, list(map(configuration.get, keys)), user=user
            )
    return partial(connector.hdfs_connect_namenode, parsed, driver, user=user)
