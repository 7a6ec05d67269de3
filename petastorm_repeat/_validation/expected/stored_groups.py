"""The keys of the groups that a reader selects, found with a plain dict."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from petastorm_repeat._validation import keys
from petastorm_repeat._validation.expected.assignment import Assignment, Request
from petastorm_repeat._validation.expected.bad_rows import BadKeys
from petastorm_repeat._validation.expected.stored import StoredRows
from petastorm_repeat._validation.expected.stored_keys import StoredKeys
from petastorm_repeat._validation.groups import GroupKey, key_of_rows


class StoredGroups(StoredKeys):
    def __init__(self, request: Request, reader: Any):
        assert isinstance(request.key, GroupKey)
        super().__init__(reader.dataset.manifest, replace(request, share=None), reader)
        self._reader, self._asked, self._group_by = reader, request, request.key.group_by
        self._columns = (*self._columns, *self._group_by)
        self._members: dict[str, list[tuple[Any, ...]]] = {}  # The key's parts in each row of each group.

    def read(self) -> Assignment:
        found, request = super().read(), self._asked
        assert found.whole is not None
        table = self._table(sorted(self._members))
        kept = request.keep.of(table if request.includes(0) else table[:0])
        found = replace(found, whole=replace(found.whole, keys=kept, share=request.share), rows=len(table))
        if self._options is None or self._options.on_bad_row == "raise":
            return found
        return replace(found, bad_keys=(BadKeys(self._reader, self._options, self._group_by, self._keys_of),))

    def _keys(self, rows: StoredRows) -> pa.Table:
        parts = [keys.key_column(rows.stored(name)).to_pylist() for name in self._key.names]
        for group, member in zip(self._groups_of(rows), zip(*parts, strict=True), strict=True):
            self._members.setdefault(group, []).append(member)
        return self._table([])

    def _keys_of(self, rows: StoredRows) -> pa.Table:
        return self._table(self._groups_of(rows))

    def _groups_of(self, rows: StoredRows) -> list[str]:
        """As text, so that NaN is equal to NaN."""
        return list(map(ascii, zip(*(rows.stored(name).to_pylist() for name in self._group_by), strict=True)))

    def _table(self, groups: Iterable[str]) -> pa.Table:
        members = [self._members[group] for group in groups]
        return keys.key_table(
            [
                [
                    rows[0][n] if name in self._group_by else key_of_rows(r[n] for r in rows)
                    for rows in members
                ]
                for n, name in enumerate(self._key.names)
            ]
        )
