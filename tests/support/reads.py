import pytest

from petastorm_repeat._sources.parquet.manifest import Manifest


@pytest.fixture
def groups_read(monkeypatch):
    """The (row group, columns) of every read, as they happen."""
    reads, read = [], Manifest.read

    def recording(self, group, columns, *limit):
        reads.append((group, list(columns)))
        return read(self, group, columns, *limit)

    monkeypatch.setattr(Manifest, "read", recording)
    return reads
