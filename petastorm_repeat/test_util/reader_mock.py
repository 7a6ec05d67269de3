"""A reader with no files behind it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from petastorm_repeat._columns.types.fields import declared_shape
from petastorm_repeat._schema.unischema import Unischema

__all__ = ["ReaderMock", "schema_data_generator_example"]


class ReaderMock:
    """An endless row reader, whose rows come from a function.

    Args:
        schema: The rows' schema.
        schema_data_generator: Is called with the schema for each row, and returns a dict of its values.
        ngram: Must be None.

    Raises:
        ValueError: `ngram` is given.
    """

    batched_output = False
    last_row_consumed = False
    num_epochs = None

    def __init__(
        self,
        schema: Unischema,
        schema_data_generator: Callable[[Unischema], Mapping[str, Any]],
        ngram: None = None,
    ) -> None:
        if ngram is not None:
            raise ValueError(f"ReaderMock cannot form NGrams, but got {ngram!r}. Write a small dataset.")
        self.schema, self.schema_data_generator, self.ngram = schema, schema_data_generator, None

    def fetch(self) -> Any:
        """Make a new row, as a named tuple."""
        return self.schema.make_namedtuple(**self.schema_data_generator(self.schema))

    def __iter__(self) -> ReaderMock:
        return self

    def __next__(self) -> Any:
        return self.fetch()

    def next(self) -> Any:
        """Make a new row, as `next(reader)` does."""
        return self.fetch()

    def __enter__(self) -> ReaderMock:
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self.stop()
        self.join()

    def reset(self) -> None:
        """There is no position to forget."""

    def stop(self) -> None:
        """There is nothing to stop."""

    def join(self) -> None:
        """There is nothing to wait for."""


def schema_data_generator_example(schema: Unischema) -> dict[str, Any]:
    """Make a row of zeros, as a dict.

    Args:
        schema: The row's schema. An axis of unknown length gets 10.
    """
    return {
        name: Decimal("0.0")
        if field.numpy_dtype is Decimal
        else np.zeros([10 if size is None else size for size in declared_shape(field)], field.numpy_dtype)
        for name, field in schema.fields.items()
    }
