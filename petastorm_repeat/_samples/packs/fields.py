"""Which columns a pack is made of, and the fields that are added to it after the shuffle."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from petastorm_repeat._columns import Block, contiguous
from petastorm_repeat._columns.blocks.buffers import list_parts, native_values, offsets_of, runs
from petastorm_repeat._columns.types.fields import declared_dtype
from petastorm_repeat._operators.base import BlockOperator, CheckRunning, Workers
from petastorm_repeat._operators.fields import PADDING_FIELD, Fields, check_names
from petastorm_repeat._options import ReaderOptions
from petastorm_repeat._samples.packs.cutting import SEGMENT_LENGTHS
from petastorm_repeat._schema.pack import IGNORED_LABEL, LABELS, POSITIONS, SEGMENTS, Pack
from petastorm_repeat._schema.unischema import UnischemaField

_NEVER_READ = ("attention_mask", POSITIONS, SEGMENTS, PADDING_FIELD)


def packed_fields(fields: Fields, options: ReaderOptions, pack: Pack) -> list[UnischemaField]:
    """Those that a pack has a value of for each token. The tokens come first."""
    wanted = {"A Pack's field": (pack.field, 1), "length_field": (pack.length_field, 0)}
    for argument, (name, axes) in ((each, given) for each, given in wanted.items() if given[0] is not None):
        check_names(argument, [str(name)], fields.known)
        field = fields.known[str(name)]
        if declared_dtype(field).kind not in "iu" or len(field.shape or ()) != axes:
            raise ValueError(
                f"{argument} must hold {'lists of ' * axes}integers, but {name!r} holds "
                f"{declared_dtype(field).type.__name__} of the shape {field.shape}. Tokenize the text once, "
                "and store the result as Parquet."
            )
    tokens, others = fields.known[pack.field], []
    limits = np.iinfo(packed_dtype(tokens, pack))
    if unfit := [each for each in (pack.eos or 0, pack.pad_value) if not limits.min <= each <= limits.max]:
        raise ValueError(
            f"eos and pad_value must fit the tokens, which are {limits.dtype}, but got {unfit[0]}."
        )
    # Without its labels, a chat would be trained on with its prompts.
    labels = [
        each for each in [fields.known.get(LABELS)] if each and each.shape and each not in fields.selected
    ]
    for field in (*fields.selected, *labels):
        is_asked = options.schema_fields is not None or field.name == options.row_id_field
        is_numbers = declared_dtype(field).kind in "biuf" and len(field.shape or ()) < 2
        if field.name in (pack.field, *_NEVER_READ) or not (is_asked or (is_numbers and field.shape)):
            continue
        if not is_numbers:
            raise ValueError(
                f"A pack can hold only numbers and plain lists of them, but {field.name!r} is selected too. "
                "Leave it out of schema_fields."
            )
        if field.name == LABELS and (not field.shape or declared_dtype(field).kind not in "iu"):
            raise ValueError("A pack's `labels` must be a list of integers. Leave that column out.")
        others.append(field)
    return [tokens, *others]


def packed_dtype(field: UnischemaField, pack: Pack) -> np.dtype:
    """While packs are shuffled. Tokens need room for an eos, and labels a sign."""
    stored = declared_dtype(field)
    if field.name not in (pack.field, LABELS):
        return stored
    return np.dtype(np.int32 if np.can_cast(stored, np.int32) else np.int64)


@dataclass(frozen=True)
class FinishPacks(BlockOperator):
    pack: Pack
    fields: tuple[UnischemaField, ...]  # of a finished pack

    step = "pack"
    knows_row_bytes = True

    @classmethod
    def of(cls, pack: Pack, packed: list[UnischemaField], has_flag: bool) -> FinishPacks:
        dtypes = {field.name: packed_dtype(field, pack).type for field in packed}
        dtypes |= {pack.field: np.int64, LABELS: np.int64, POSITIONS: np.int64, SEGMENTS: np.int32}
        fields = [UnischemaField(name, dtype, (pack.length,)) for name, dtype in dtypes.items()]
        return cls(pack, (*fields, *[UnischemaField(PADDING_FIELD, np.bool_, ())] * has_flag))

    def __call__(self, block: Block, check_running: CheckRunning) -> Block:
        firsts, lengths = list_parts(contiguous(block.columns[SEGMENT_LENGTHS]))
        sizes, shape = np.asarray(native_values(lengths)), (block.num_rows, self.pack.length)
        numbers = runs(np.ones(block.num_rows, np.int64), np.diff(firsts)).astype(np.int32)
        # The padding is one more segment of each pack, which may be empty.
        padding = self.pack.length - np.diff(offsets_of(sizes)[firsts])
        sizes, numbers = np.insert(sizes, firsts[1:], padding), np.insert(numbers, firsts[1:], 0)
        starts = offsets_of(sizes)[:-1]
        positions = np.repeat(-(starts % self.pack.length), sizes).reshape(shape)
        positions += np.arange(self.pack.length)
        labels = block.columns.get(LABELS, block.columns[self.pack.field]).astype(np.int64)
        labels.reshape(-1)[starts[sizes > 0]] = IGNORED_LABEL
        labels.reshape(-1)[runs(starts[numbers == 0], padding)] = IGNORED_LABEL
        if PADDING_FIELD in block.columns:
            labels[block.columns[PADDING_FIELD]] = IGNORED_LABEL
        made = {LABELS: labels, POSITIONS: positions, SEGMENTS: np.repeat(numbers, sizes).reshape(shape)}
        # They are copied, since a view may lie in a row group that is kept for later epochs.
        kept = {
            f.name: block.columns[f.name].astype(f.numpy_dtype) for f in self.fields if f.name not in made
        }
        return Block(kept | made, block.num_rows)

    def run(self, block: Block, workers: Workers) -> Block:
        return self(block, workers.check_running)  # It holds no code of the user's.

    def row_bytes(self, block: Block) -> float:
        return self.pack.length * sum(declared_dtype(field).itemsize for field in self.fields)
