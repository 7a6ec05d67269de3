"""From stored cells to values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from petastorm_repeat._columns import Block, decode_column, decoded_row_bytes
from petastorm_repeat._columns.decoding.image_files import check_image_sizes
from petastorm_repeat._meter import Timing
from petastorm_repeat._operators.base import BlockOperator, CheckRunning
from petastorm_repeat._operators.fields import Fields
from petastorm_repeat._schema.codecs import NdarrayCodec, ScalarCodec
from petastorm_repeat._schema.unischema import UnischemaField


@dataclass(frozen=True)
class Decode(BlockOperator):
    fields: Fields

    def __call__(self, block: Block, check_running: CheckRunning) -> Block:
        fields = [field for field in self.fields.selected if field.name in self.fields.schema.fields]
        return _decoded(self._checked(block, fields), fields)

    def _checked(self, block: Block, fields: Iterable[UnischemaField]) -> Block:
        for field in fields:
            check_image_sizes(block.columns[field.name], field, self.fields.max_image_pixels)
        return block

    @property
    def knows_row_bytes(self) -> bool:
        return all(map(_has_known_size, self.fields.selected))

    def row_bytes(self, block: Block) -> float:
        return sum(decoded_row_bytes(f, block.sizes[f.name] / block.num_rows) for f in self.fields.selected)


def _has_known_size(field: UnischemaField) -> bool:
    is_as_stored = field.codec is None or type(field.codec) in (ScalarCodec, NdarrayCodec)
    return is_as_stored or (bool(field.shape) and all(size is not None and size >= 0 for size in field.shape))


def decoded(block: Block, fields: Iterable[UnischemaField]) -> Block:
    """For an operator that does more, whose time is counted apart from this."""
    with Timing("decode") as timing:
        return timing.made(_decoded(block, fields))


def _decoded(block: Block, fields: Iterable[UnischemaField]) -> Block:
    return Block({f.name: decode_column(block.columns[f.name], f) for f in fields}, block.num_rows)
