"""Other pipelines as one source. The mixture's order says which of their rows it wants."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from petastorm_repeat._columns import Block, from_cells, to_cells
from petastorm_repeat._operators.base import BadRow
from petastorm_repeat._order.addresses import Units
from petastorm_repeat._runtime.pipeline import Pipeline
from petastorm_repeat._runtime.pool import Pool
from petastorm_repeat._sources.base import Source


class Ingredient(NamedTuple):
    pipeline: Pipeline
    pool: Pool  # runs its operators


class MixtureSource(Source):
    def __init__(self, ingredients: Sequence[Ingredient], rows: int, as_stored: Collection[str]):
        """The fields `as_stored` are in the same form in all sources."""
        self.ingredients, self._as_stored = ingredients, as_stored
        self.units = Units(np.array([rows]), np.array([rows]))
        self.bytes_per_row = max(each.pipeline.bytes_per_row for each in ingredients)

    @property
    def bad_rows(self) -> list[BadRow]:
        return [row for each in self.ingredients for row in each.pipeline.bad_rows]

    def in_one_form(self, block: Block, of: Ingredient) -> Block:
        """A source's finished rows, so that they can be joined with any other's."""
        columns = {}
        for field in of.pipeline.output.fields:
            column = block.columns[field.name]
            is_ready = field.name in self._as_stored or isinstance(column, np.ndarray)
            columns[field.name] = column if is_ready else from_cells(to_cells(column, field), field)
        return Block(columns, block.num_rows)

    def suggested_fills(self, holds_text: bool) -> dict[str, Any]:
        found = (each.pipeline.source.suggested_fills(holds_text) for each in self.ingredients)
        return {name: value for fills in found for name, value in fills.items()}

    def check_running(self) -> None:
        for each in self.ingredients:
            each.pool.check_running()

    def release(self) -> None:
        for each in self.ingredients:
            each.pool.release()
            each.pipeline.source.release()


def sources_of(pipeline: Pipeline) -> list[Pipeline]:
    """Those that read stored rows: a mixture's sources, or else the pipeline itself."""
    source = pipeline.source
    return [each.pipeline for each in source.ingredients] if isinstance(source, MixtureSource) else [pipeline]
