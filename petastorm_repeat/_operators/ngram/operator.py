"""Forms an NGram's windows from the rows of one unit, as Petastorm does. Their number is not known."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from petastorm_repeat._columns import Block, to_cells
from petastorm_repeat._operators.base import BlockOperator, CheckRunning
from petastorm_repeat._operators.decode import Decode
from petastorm_repeat._operators.fields import Fields, ngram_schemas
from petastorm_repeat._operators.ngram.definition import timestamp_name
from petastorm_repeat._operators.ngram.starts import window_starts


@dataclass(frozen=True)
class FormNGrams(BlockOperator):
    rows: Decode

    step = "ngram"
    keeps_length = False
    needs_whole_units = True

    def __call__(self, block: Block, check_running: CheckRunning) -> Block:
        ngram, schema = self.rows.fields.ngram, self.rows.fields.schema
        rows, timestamp = self.rows(block, check_running), timestamp_name(ngram)
        starts = window_starts(ngram, np.asarray(to_cells(rows.columns[timestamp], schema.fields[timestamp])))
        return windows_at(rows, starts, self.rows.fields)


def windows_at(rows: Block, starts: np.ndarray, fields: Fields) -> Block:
    columns = {}
    for offset, (step, step_schema) in enumerate(ngram_schemas(fields.ngram, fields.schema).items()):
        at_step = rows.select(step_schema.fields).take(starts + offset)
        columns.update({f"{step}/{name}": column for name, column in at_step.columns.items()})
    return Block(columns, len(starts))
