"""Columns of values: from Arrow, through codecs and user code, to rows, batches and tensors."""

# ruff: noqa: F401
from petastorm_repeat._columns.blocks.block import Block, CellError, Column, contiguous, object_column
from petastorm_repeat._columns.conversion.batches import to_batch
from petastorm_repeat._columns.conversion.cells import cell_lengths, to_cells
from petastorm_repeat._columns.conversion.conform import as_returned, from_cells
from petastorm_repeat._columns.conversion.frames import from_frame, to_frame
from petastorm_repeat._columns.conversion.numbers import is_numeric, to_numbers
from petastorm_repeat._columns.decoding.decode import decode_column, decoded_row_bytes
from petastorm_repeat._columns.nulls.fill import check_fill, fill_column, stored_fill
from petastorm_repeat._columns.types.fields import infer_field
from petastorm_repeat._columns.types.normalize import normalize_column, normalized_type
