"""Small Parquet datasets whose `id` column is each row's storage position."""

import pyarrow as pa
import pyarrow.parquet as pq


def write_ids(folder, group_sizes, groups_per_file=3, **columns):
    """Write row groups of the given sizes. Each keyword adds a column, as a function of the id."""
    folder.mkdir(parents=True, exist_ok=True)
    ids = range(sum(group_sizes))
    table = pa.table({"id": pa.array(ids, pa.int64()), **{k: list(map(f, ids)) for k, f in columns.items()}})
    start = 0
    for first in range(0, len(group_sizes), groups_per_file):
        with pq.ParquetWriter(folder / f"part-{first:05d}.parquet", table.schema) as writer:
            for size in group_sizes[first : first + groups_per_file]:
                writer.write_table(table.slice(start, size), row_group_size=max(size, 1))
                start += size
    return str(folder)


def ids_of(elements):
    """The ids in rows or batches, in order, whether NumPy's, TensorFlow's or PyTorch's."""
    import numpy as np

    columns = (element["id"] if isinstance(element, dict) else element.id for element in elements)
    return [int(value) for column in columns for value in np.ravel(np.asarray(column))]


def assert_exact_epochs(ids, expected, epochs):
    """Each stretch of `len(expected)` ids holds every expected id as often as expected."""
    expected = sorted(expected)
    assert len(ids) == len(expected) * epochs
    for epoch in range(epochs):
        assert sorted(ids[epoch * len(expected) : (epoch + 1) * len(expected)]) == expected, f"epoch {epoch}"
