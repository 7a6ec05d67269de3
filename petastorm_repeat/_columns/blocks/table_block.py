"""A block whose numbers stay in one Arrow table, so that to cut or join it is one call for all of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from petastorm_repeat._columns.blocks.block import Block, Column


@dataclass(frozen=True, eq=False)
class _Columns(Mapping[str, Column]):
    names: tuple[str, ...]
    widths: Mapping[str, int]  # of the table's columns, in its order
    table: pa.Table
    others: Block

    def __getitem__(self, name: str) -> Column:
        return self.table.column(name) if name in self.widths else self.others.columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class TableBlock(Block):
    columns: _Columns

    @staticmethod
    def of(table: pa.Table, widths: Mapping[str, int], others: Mapping[str, Column]) -> Block:
        """`widths` names the table's columns of numbers, with the bytes of each value."""
        if not widths:
            return Block(others, table.num_rows)
        numbers = table if len(widths) == table.num_columns else table.select(list(widths))
        names = tuple(dict.fromkeys([*table.column_names, *others]))
        return TableBlock(_Columns(names, widths, numbers, Block(others, table.num_rows)), table.num_rows)

    @property
    def nbytes(self) -> int:
        return sum(self.columns.widths.values()) * self.num_rows + self.columns.others.nbytes

    @cached_property
    def sizes(self) -> dict[str, int]:
        own, others = self.columns, self.columns.others.sizes
        return {
            name: others[name] if name in others else own.widths[name] * self.num_rows for name in own.names
        }

    def slice(self, start: int, stop: int | None = None) -> Block:
        own, others = self.columns, self.columns.others.slice(start, stop)
        if others is own.others:
            return self
        table = own.table.slice(min(start, self.num_rows), others.num_rows)
        return TableBlock(_Columns(own.names, own.widths, table, others), others.num_rows)

    def compacted(self) -> Block:
        if self.num_rows < 2:
            return super().compacted()
        own = self.columns
        table = pa.concat_tables(
            [own.table[:1], own.table[1:]]
        ).combine_chunks()  # One chunk would not be copied.
        return TableBlock(replace(own, table=table, others=own.others.compacted()), self.num_rows)

    def select(self, names: Iterable[str]) -> Block:
        own, names = self.columns, tuple(dict.fromkeys(names))
        if own.widths.keys() - names:
            return super().select(names)
        others = own.others.select(name for name in names if name not in own.widths)
        return TableBlock(replace(own, names=names, others=others), self.num_rows)

    def with_columns(self, columns: Mapping[str, Column]) -> Block:
        own = self.columns
        if not own.widths.keys().isdisjoint(columns):
            return super().with_columns(columns)
        names = tuple(dict.fromkeys([*own.names, *columns]))
        return TableBlock(replace(own, names=names, others=own.others.with_columns(columns)), self.num_rows)

    @classmethod
    def end_to_end(cls, blocks: Sequence[Block]) -> Block:
        own, *rest = parts = [block.columns for block in blocks if isinstance(block, TableBlock)]
        if len(parts) < len(blocks) or not all(part.table.schema.equals(own.table.schema) for part in rest):
            return super().end_to_end(blocks)
        table, others = pa.concat_tables([p.table for p in parts]), Block.concat([p.others for p in parts])
        return TableBlock(replace(own, table=table, others=others), others.num_rows)
