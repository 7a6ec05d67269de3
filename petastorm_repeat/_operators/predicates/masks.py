"""Which rows of a block a predicate keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat import _columns
from petastorm_repeat._columns.blocks.block import Block, Column, contiguous, each_row
from petastorm_repeat._operators.predicates.definitions import (
    behaves_as,
    hash_bounds,
    in_intersection,
    in_negate,
    in_pseudorandom_split,
    in_reduce,
    in_set,
    membership,
    negated,
    reduction,
    tested_field,
)
from petastorm_repeat._operators.predicates.split_hash import split_hash
from petastorm_repeat._operators.predicates.value_set import domain_of_type
from petastorm_repeat._schema.unischema import UnischemaField

Fields = Mapping[str, UnischemaField]

# More than the length of any slice of a text that a predicate is likely to take.
_PROBE_ROWS = 1024


def row_mask(predicate: Any, block: Block, fields: Fields, *, batched: bool) -> np.ndarray:
    """One boolean for each row of `block`, which holds the predicate's columns, decoded."""
    if block.num_rows == 0:
        return np.zeros(0, bool)
    if behaves_as(predicate, in_negate):
        return ~row_mask(negated(predicate), block, fields, batched=batched)
    if behaves_as(predicate, in_reduce):
        function, parts = reduction(predicate)
        if batched or function in (all, any):
            masks = [row_mask(part, block, fields, batched=batched) for part in parts]
            return _reduced(function, np.array(masks, bool).reshape(-1, block.num_rows))
    if any(behaves_as(predicate, kind) for kind in (in_set, in_intersection, in_pseudorandom_split)):
        name = tested_field(predicate)
        return _built_in_mask(predicate, block.columns[name], fields[name])

    wanted = set(predicate.get_fields())
    block = block.select(name for name in block.columns if name in wanted)
    if not batched:
        return _by_row(predicate, block, fields)
    return _own_mask(predicate, block, fields)


def _own_mask(predicate: Any, block: Block, fields: Fields) -> np.ndarray:
    """A user's predicate in a batch reader. Code for one row may run on a Series, and answer wrongly."""
    frame = _columns.to_frame(block, [fields[name] for name in block.columns])
    if _slices_cells(predicate, frame):
        mask = _plain_answers(predicate, block, fields)
        if mask is not None:
            return mask

    def to_mask(answer: Any) -> np.ndarray:
        mask = _as_mask(answer, block.num_rows)
        # `x is None` is false of any Series, so a row with a null is asked about by itself.
        with_null = np.flatnonzero(frame.isna().to_numpy().any(axis=1))
        answers = _plain_answers(predicate, block.take(with_null), fields) if len(with_null) else None
        if answers is not None:
            mask[with_null] = answers
        return mask

    return _at_once_or_by_row(
        lambda: predicate.do_include(frame), lambda: _by_row(predicate, block, fields), to_mask
    )


def _slices_cells(predicate: Any, frame: Any) -> bool:
    """Whether it loses rows of a long frame, as `path[-4:] == ".jpg"` does."""
    if not any(dtype.kind == "O" for dtype in frame.dtypes):
        return False
    probe = frame.iloc[np.arange(_PROBE_ROWS) % len(frame)].reset_index(drop=True)
    try:
        return np.shape(predicate.do_include(probe)) not in ((), (_PROBE_ROWS,))
    except Exception:
        return False  # The call on the real frame decides what that means.


def _plain_answers(predicate: Any, block: Block, fields: Fields) -> np.ndarray | None:
    """The answers row by row, or None if the predicate is written for a DataFrame alone."""
    answers = []
    for row in _rows(block, fields):
        try:
            answers.append(predicate.do_include(row))
        except Exception:
            return None
        # `~(key == "a")` gives -2 for one row.
        if not isinstance(answers[-1], bool | np.bool_):
            return None
    return np.array(answers, bool)


def _built_in_mask(predicate: Any, column: Column, field: UnischemaField) -> np.ndarray:
    def ask_about(cells: Column) -> np.ndarray:
        return _truth(predicate.do_include({field.name: cell}) for cell in _columns.to_cells(cells, field))

    column = contiguous(column)
    if isinstance(column, np.ndarray):
        if column.ndim != 1 or column.dtype.kind not in "iu" or np.ma.isMaskedArray(column):
            return ask_about(column)
        column = pa.array(column)
    if behaves_as(predicate, in_pseudorandom_split):
        if _is_integer_or_text(column.type):
            low, high = hash_bounds(predicate)
            return _by_distinct(
                column, lambda distinct: _truth(low <= split_hash(v) < high for v in distinct.to_pylist())
            )
    elif behaves_as(predicate, in_set):
        if domain_of_type(column.type):
            return membership(predicate).passes(column)
    elif (pa.types.is_list(column.type) or pa.types.is_large_list(column.type)) and domain_of_type(
        column.type.value_type
    ):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        found_before = np.concatenate([[0], np.cumsum(membership(predicate).passes(column.flatten()))])
        ends = np.cumsum(lengths)
        return found_before[ends] > found_before[ends - lengths]
    return _by_distinct(column, ask_about)


def _is_integer_or_text(arrow_type: pa.DataType) -> bool:
    return pa.types.is_integer(arrow_type) or arrow_type in (pa.string(), pa.large_string())


def _by_distinct(column: pa.Array, ask_about: Callable[[pa.Array], np.ndarray]) -> np.ndarray:
    """Ask once for each distinct value, where Arrow can find them."""
    # Floats are left out because 0.0 and -0.0 are equal, yet hash to different subsets.
    if (
        pa.types.is_floating(column.type)
        or pa.types.is_dictionary(column.type)
        or pa.types.is_null(column.type)
    ):
        return ask_about(column)
    try:
        encoded = pc.dictionary_encode(column, null_encoding="encode")
    except pa.ArrowNotImplementedError:
        return ask_about(column)
    return ask_about(encoded.dictionary)[encoded.indices.to_numpy()]


def _reduced(function: Callable[[list[Any]], Any], masks: np.ndarray) -> np.ndarray:
    if function in (all, any):
        return (np.logical_and if function is all else np.logical_or).reduce(masks)
    import pandas as pd

    return _at_once_or_by_row(
        lambda: function([pd.Series(mask) for mask in masks]),
        lambda: _truth(function(answers) for answers in masks.T.tolist()),
        lambda answer: _as_mask(answer, masks.shape[1]),
    )


def _by_row(predicate: Any, block: Block, fields: Fields) -> np.ndarray:
    if not block.columns:
        raise ValueError(
            f"A predicate must name at least one column, but {predicate!r} names none. "
            "Return the names from get_fields()."
        )
    return _truth(each_row(predicate.do_include, _rows(block, fields)))


def _rows(block: Block, fields: Fields) -> Iterable[dict[str, Any]]:
    cells = (_columns.to_cells(column, fields[name]) for name, column in block.columns.items())
    return (dict(zip(block.columns, row, strict=True)) for row in zip(*cells, strict=True))


def _at_once_or_by_row(
    at_once: Callable[[], Any], by_row: Callable[[], np.ndarray], to_mask: Callable[[Any], np.ndarray]
) -> np.ndarray:
    try:
        answer = at_once()
    except (TypeError, ValueError, AttributeError):
        # How code written for one row fails on a Series. A real fault is raised again, chained to this one.
        return by_row()
    return by_row() if np.ndim(answer) == 0 else to_mask(answer)


def _as_mask(answer: Any, rows: int) -> np.ndarray:
    if np.shape(answer) != (rows,):
        raise ValueError(
            f"A batch reader's predicate must give one boolean for each of {rows} rows, but gave shape "
            f"{np.shape(answer)}. Return the condition itself, such as `frame['id'] > 3`."
        )
    import pandas as pd

    # pandas matches a mask to rows by label, and a null comparison keeps no row.
    series = pd.Series(answer)
    if not series.index.is_monotonic_increasing:
        series = series.sort_index()
    known = series.notna().to_numpy()
    mask = np.zeros(rows, bool)
    mask[known] = series[known].to_numpy(dtype=bool)
    return mask


def _truth(answers: Iterable[Any]) -> np.ndarray:
    return np.fromiter(map(bool, answers), bool)
