"""A small table of queries and users, and any form of its groups as plain lists."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from petastorm_repeat import Jagged

ROWS = 61
KEYS = {"together": ["query"], "scattered": ["user"], "two columns": ["keep", "name"]}


def stored_row(i):
    return {
        "id": i,
        "query": int((i * 9) ** 0.5),
        "user": i * i % 13,
        "name": f"n{i % 4}",
        "keep": int(i % 5 > 0),
        "text": f"t{i}",
        "x": i / 2,
        "vector": [i + 0.5, -1.0],
        "tags": list(range(i, i + i % 3)),
    }


def write_groups(folder):
    table = pa.Table.from_pylist(list(map(stored_row, range(ROWS))))
    for number, (start, stop) in enumerate(pairwise([0, 20, 21, ROWS])):
        pq.write_table(table[start:stop], folder / f"{number}.parquet", row_group_size=7)
    return str(folder)


def stored_groups(keys, only_kept=False):
    groups = {}
    for row in map(stored_row, range(ROWS)):
        if row["keep"] or not only_kept:
            groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return [
        {name: rows[0][name] if name in keys else [row[name] for row in rows] for name in rows[0]}
        for rows in groups.values()
    ]


def as_lists(value):
    if isinstance(value, Jagged):
        values, offsets = map(as_lists, value)
        assert offsets[0] == 0 and offsets[-1] == len(values)
        return [values[start:stop] for start, stop in pairwise(offsets)]
    if isinstance(value, dict):
        return {name: as_lists(each) for name, each in value.items()}
    if hasattr(value, "to_list") or hasattr(value, "numpy"):
        return as_lists(value.to_list() if hasattr(value, "to_list") else value.numpy())
    if isinstance(value, np.ndarray | np.generic):
        return as_lists(value.tolist())
    if isinstance(value, list):
        return list(map(as_lists, value))
    return value.decode() if isinstance(value, bytes) else value


def groups_in(element):
    """Of one group or a batch of them."""
    columns = as_lists(element if isinstance(element, dict) else element._asdict())
    columns.pop("is_padding", None)
    if not isinstance(columns["id"][0], list):
        return [columns]
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
