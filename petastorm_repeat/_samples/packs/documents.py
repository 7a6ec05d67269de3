"""Reads a row group's documents, or only their lengths, and checks them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from petastorm_repeat._columns import Block, CellError, cell_lengths, decode_column, to_batch
from petastorm_repeat._columns.conversion.leaf_cells import leaf_cells
from petastorm_repeat._columns.conversion.numbers import numbers_of
from petastorm_repeat._columns.types.leaves import leaves_of
from petastorm_repeat._order.addresses import Span
from petastorm_repeat._samples.packs.cutting import Documents
from petastorm_repeat._samples.packs.fields import packed_dtype
from petastorm_repeat._schema.pack import IGNORED_LABEL, LABELS, Pack
from petastorm_repeat._schema.unischema import UnischemaField
from petastorm_repeat._sources.base import as_block
from petastorm_repeat._sources.limits import Pace
from petastorm_repeat._sources.parquet.manifest import Manifest
from petastorm_repeat._sources.parquet.source import PIECE_BYTES, ParquetSource


class DocumentReader:
    def __init__(
        self,
        source: ParquetSource,
        pack: Pack,
        fields: Sequence[UnischemaField],
        stated: UnischemaField | None,
    ):
        """`fields` begins with the tokens, and `stated` is the `length_field`."""
        self._pack, self.fields, self._stated = pack, fields, stated
        self.source = source.narrowed([*fields, *([stated] if stated and stated not in fields else [])])
        self._of_lengths = source.narrowed([stated or fields[0]])

    def lengths(self, group: int) -> Iterator[Documents]:
        """With no values."""
        for block in _blocks(self._of_lengths, group, Pace(1 << 16), PIECE_BYTES, 1):
            with self.source.locating_errors(block):
                lengths = self._stated_lengths(block) if self._stated else _lengths(block, self.fields[0])
                lengths = self._with_eos(lengths)
            yield Documents(lengths[lengths > 0], {})

    def documents(
        self, group: int, pace: Pace | None, buffer_bytes: int, streams: int
    ) -> Iterator[Documents]:
        """With no `pace`, the group is read whole."""
        for block in _blocks(self.source, group, pace, buffer_bytes, streams):
            block = block.with_columns({f.name: self._decoded(block, f) for f in self.fields})
            with self.source.locating_errors(block):
                lengths = self._checked_lengths(block)
            if not lengths.all():
                block, lengths = block.take(np.flatnonzero(lengths)), lengths[lengths > 0]
            with self.source.locating_errors(block):
                values = {field.name: self._values(block, field, lengths) for field in self.fields}
                documents = Documents(self._with_eos(lengths), values)
            yield documents

    def _decoded(self, block: Block, field: UnischemaField) -> object:
        with self.source.locating_errors(block):
            return decode_column(block.columns[field.name], field)

    def _checked_lengths(self, block: Block) -> np.ndarray:
        lengths = _lengths(block, self.fields[0])
        others = {field.name: _lengths(block, field) for field in self.fields[1:] if field.shape}
        if self._stated is not None:
            remedy = "Mend it, or leave length_field out"
            _check_equal(
                self._stated.name, self._stated_lengths(block), lengths, "it gives the length", remedy
            )
        for name, own in others.items():
            remedy = "Give each token a label" if name == LABELS else "Leave it out with schema_fields"
            _check_equal(name, own, lengths, "it has the length", remedy)
        return lengths

    def _stated_lengths(self, block: Block) -> np.ndarray:
        assert self._stated is not None
        column = decode_column(block.columns[self._stated.name], self._stated)
        # A null document has a null length, or -1 from Spark's size().
        return np.maximum(np.ma.filled(to_batch(column, self._stated), 0).astype(np.int64), 0)

    def _with_eos(self, lengths: np.ndarray) -> np.ndarray:
        pack = self._pack
        lengths = lengths + (lengths > 0) * (pack.eos is not None)
        if pack.method == "best_fit" and (is_long := lengths > pack.length).any():
            problem = (
                f"method='best_fit' keeps documents whole, but this one has {lengths[is_long][0]} tokens"
                f"{' with its eos' * (pack.eos is not None)}, and a pack holds {pack.length}. Use "
                "method='split' or a greater length, or leave long documents out with filters."
            )
            raise CellError(pack.field, int(is_long.argmax()), problem)
        return lengths

    def _values(self, block: Block, field: UnischemaField, lengths: np.ndarray) -> np.ndarray:
        pack, values = self._pack, numbers_of(leaf_cells(block.columns[field.name], leaves_of(field)[0]))
        values = values.astype(packed_dtype(field, pack), copy=False)
        if not field.shape:
            return np.repeat(values, lengths + (pack.eos is not None))
        if pack.eos is None:
            return values
        added = values[(ends := np.cumsum(lengths)) - 1]
        if field.name in (pack.field, LABELS):
            added = np.where((added == IGNORED_LABEL) & (field.name == LABELS), IGNORED_LABEL, pack.eos)
        return np.insert(values, ends, added)


def check_not_padded(manifest: Manifest, rows: np.ndarray) -> None:
    """A stored padding token would be trained on. `rows` are the selected ones of each group."""
    for group in np.flatnonzero(rows).tolist() if "attention_mask" in manifest.arrow_schema.names else ():
        if manifest.shows_zeros(group, "attention_mask"):
            raise ValueError(
                f"Documents must be stored with no padding to be packed, but attention_mask has zeros in "
                f"{manifest.describe(group)}. Tokenize them again without padding."
            )


def _blocks(
    source: ParquetSource, group: int, pace: Pace | None, buffer_bytes: int, streams: int
) -> Iterator[Block]:
    if rows := int(source.units.rows[group]):
        if pace is None and not source.is_large(group):
            yield as_block(source.read(Span(group, 0, rows)))
            return
        for block in source.pieces(group, buffer_bytes, streams, pace or Pace(1 << 16)):
            if block.num_rows:
                yield as_block(source.finished(block, Span(group, 0, block.num_rows)))


def _lengths(block: Block, field: UnischemaField) -> np.ndarray:
    return cell_lengths(decode_column(block.columns[field.name], field)).astype(np.int64, copy=False)


def _check_equal(name: str, own: np.ndarray, lengths: np.ndarray, says: str, remedy: str) -> None:
    if (differs := own != lengths).any():
        row = int(differs.argmax())
        raise CellError(
            name, row, f"{says} {own[row]}, but the document has {lengths[row]} tokens. {remedy}."
        )
