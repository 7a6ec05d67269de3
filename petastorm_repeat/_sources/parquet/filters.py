"""A reader's `filters`, and what folders and footers prove about them or about a built-in predicate."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from petastorm_repeat import _columns
from petastorm_repeat._columns.types.fields import as_dtype, scalar_class, split_lists
from petastorm_repeat._operators.predicates import logic
from petastorm_repeat._operators.predicates.conditions import COMPARISONS, Condition
from petastorm_repeat._operators.predicates.definitions import behaves_as, in_intersection, in_set, membership
from petastorm_repeat._operators.predicates.expressions import Computed, expression_test
from petastorm_repeat._operators.predicates.pruning import predicate_test
from petastorm_repeat._operators.predicates.value_set import ValueSet, domain_of_type, plain
from petastorm_repeat._schema.codecs import ScalarCodec
from petastorm_repeat._schema.unischema import UnischemaField
from petastorm_repeat._sources.layouts.folder_forms import check_form
from petastorm_repeat._sources.layouts.listing import Listing
from petastorm_repeat._sources.layouts.partitions import PARTITION_MARK
from petastorm_repeat._sources.parquet.manifest import Manifest
from petastorm_repeat._sources.parquet.schemas import conform
from petastorm_repeat._sources.parquet.statistics import judge, judge_bounds
from petastorm_repeat._sources.stores.file_bytes import DataFile

_OPERATORS = ("==", *COMPARISONS, "in", "not in")


class Filters:
    """Conditions joined by AND, in alternatives joined by OR; or an expression of pyarrow's."""

    def __init__(self, filters: Any):
        self._test = expression_test(filters) if isinstance(filters, pc.Expression) else _listed_test(filters)
        self.columns = tuple(
            dict.fromkeys(name for leaf in logic.leaves(self._test) for name in leaf.columns)
        )
        self._types: dict[str, pa.DataType] = {}
        self._pruner = _Pruner()
        self._has_checked_forms = False

    def check(self, arrow_schema: pa.Schema) -> None:
        """Refuse what does not fit the dataset's columns. From then on, `mask` compares in their types."""
        for name in self.columns:
            if name not in arrow_schema.names:
                raise ValueError(
                    f"filters name the column {name!r}, which the dataset does not have. "
                    f"Choose from {arrow_schema.names}."
                )
        self._types = {name: _columns.normalized_type(arrow_schema.field(name).type) for name in self.columns}
        for leaf in logic.leaves(self._test):
            if isinstance(leaf, Computed):
                leaf.passes(pa.schema(self._types.items()).empty_table())
            else:
                _check(leaf, arrow_schema)

    def keeps_file(self, listing: Listing, file: DataFile) -> bool:
        """False if the file's folders, or a table's log, show that none of its rows passes."""
        if not self._has_checked_forms:
            _check_forms(self._test, listing)
            self._has_checked_forms = True
        return logic.verdict(self._test, lambda leaf: self._pruner.by_log(leaf, listing, file)) is not False

    def verdict(self, manifest: Manifest, group: int) -> bool | None:
        """True if every row of the group passes, False if none does, None if it must be read to know."""
        if not manifest.group_rows[group]:
            return False
        return logic.verdict(self._test, lambda leaf: self._pruner.by_footer(leaf, manifest, group))

    def mask(self, table: pa.Table) -> np.ndarray:
        """Which rows pass. The table holds at least `columns`."""
        for name, kind in self._types.items():
            column = _columns.normalize_column(table[name], table.field(name))
            if column.type != kind:  # One file may store it narrower, or not at all.
                column = (
                    pa.nulls(len(column), kind)
                    if column.type == pa.null()
                    else conform(pa.chunked_array([_columns.contiguous(column)]), kind)
                )
            table = table.set_column(table.schema.get_field_index(name), name, column)
        return logic.mask(self._test, lambda leaf: _passes(leaf, table), table.num_rows)


def ruled_out_by_predicate(
    predicate: Any, manifest: Manifest, fields: Mapping[str, UnischemaField], groups: np.ndarray
) -> np.ndarray:
    """Narrows the mask `groups` to those in which the footers prove that the predicate keeps no row.

    Raises ValueError if the predicate lists a value that its column cannot be compared with.
    """
    test, schema, pruner = predicate_test(predicate), manifest.arrow_schema, _Pruner()
    conditions: dict[int, Condition] = {}
    for leaf in logic.leaves(test):
        if behaves_as(leaf, in_set) or behaves_as(leaf, in_intersection):
            condition = membership(leaf)
            axes, kind = _seen_as_stored(condition.column, schema, fields)
            if kind is not None and behaves_as(leaf, in_set) and not axes:
                _check(condition, schema)
                conditions[id(leaf)] = condition
            elif kind is not None and behaves_as(leaf, in_intersection) and axes:
                condition.check(kind, is_partition=False)

    def is_ruled_out(group: int) -> bool:
        def decide(leaf: Any) -> bool | None:
            return pruner.by_footer(conditions[id(leaf)], manifest, group) if id(leaf) in conditions else None

        return logic.verdict(test, decide) is False

    ruled_out = np.zeros_like(groups)
    if conditions:
        ruled_out[groups] = [is_ruled_out(group) for group in np.flatnonzero(groups).tolist()]
    return ruled_out


class _Pruner:
    """Says of one leaf of a test whether every row passes (True), none does (False) or it is unknown."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Pruner, ()

    def by_folders(self, leaf: Condition | Computed, listing: Listing, file: DataFile) -> bool | None:
        if any(name not in listing.partition_schema.names for name in leaf.columns):
            return None
        values = {name: listing.partition_scalar(file, name) for name in leaf.columns}
        key = (id(leaf), *((value.type, file.partition.get(name)) for name, value in values.items()))
        if key not in self._known:
            row = pa.table({name: pa.repeat(value, 1) for name, value in values.items()} or {"": [None]})
            self._known[key] = bool(_passes(leaf, row)[0])
        return self._known[key]

    def by_log(self, leaf: Condition | Computed, listing: Listing, file: DataFile) -> bool | None:
        known = self.by_folders(leaf, listing, file)
        if known is not None or isinstance(leaf, Computed):
            return known
        bounds = listing.bounds(file, leaf.column)
        if bounds is None or leaf.parses_text(bounds.values.type):
            return None
        return judge_bounds(leaf, bounds, pa.types.is_floating(bounds.values.type))

    def by_footer(self, leaf: Condition | Computed, manifest: Manifest, group: int) -> bool | None:
        number = int(manifest.group_file[group])
        known = self.by_folders(leaf, manifest.listing, manifest.files[number])
        if known is not None or isinstance(leaf, Computed):
            return known
        name, layout = leaf.column, manifest.layout(number)
        if name not in layout.leaves_of:
            return leaf.passes_null
        stored = layout.schema.field(name).type
        if stored.num_fields or isinstance(stored, pa.BaseExtensionType):
            return None
        metadata, (index,) = manifest.file_metadata(number), layout.leaves_of[name]
        chunk = metadata.row_group(int(manifest.group_index[group])).column(index)
        if not layout.leaves[index].describes(chunk):
            return None
        return judge(leaf, chunk, stored, manifest.arrow_schema.field(name).type, metadata.created_by)


def _passes(leaf: Condition | Computed, table: pa.Table) -> np.ndarray:
    return leaf.passes(table if isinstance(leaf, Computed) else table[leaf.column])


def _check(condition: Condition, arrow_schema: pa.Schema) -> None:
    field = arrow_schema.field(condition.column)
    condition.check(field.type, is_partition=PARTITION_MARK in (field.metadata or {}))


def _check_forms(test: Any, listing: Listing) -> None:
    texts = {each.name for each in listing.partition_schema if domain_of_type(each.type) == "text"}
    for leaf in logic.leaves(test):
        if isinstance(leaf, Condition) and leaf.column in texts and "text" in leaf.values.by_domain:
            values = {listing.partition_scalar(file, leaf.column).as_py() for file in listing.files}
            check_form(leaf, values - {None})


def _seen_as_stored(
    name: str, arrow_schema: pa.Schema, fields: Mapping[str, UnischemaField]
) -> tuple[int, pa.DataType | None]:
    """A column's depth of lists and the type inside them; None unless decoding leaves its values alone."""
    if name not in arrow_schema.names:
        return 0, None
    field, (axes, kind) = fields[name], split_lists(_columns.normalized_type(arrow_schema.field(name).type))
    kinds = {as_dtype(field.numpy_dtype).kind, as_dtype(scalar_class(kind)).kind}
    is_alike = field.numpy_dtype is scalar_class(kind) or kinds <= set("iu") or kinds <= set("US")
    is_plain = field.codec is None or type(field.codec) is ScalarCodec
    return len(axes), kind if is_alike and is_plain and domain_of_type(kind) else None


def _listed_test(filters: Any) -> Any:
    if not isinstance(filters, list | tuple):
        raise _malformed(filters)
    is_flat = all(isinstance(item, list | tuple) and item and isinstance(item[0], str) for item in filters)
    alternatives = [filters] if is_flat else filters
    if not is_flat and not all(isinstance(each, list | tuple) and each for each in alternatives):
        raise _malformed(filters)
    return logic.AnyOf(tuple(logic.AllOf(tuple(map(_condition, each))) for each in alternatives))


def _condition(item: Any) -> Condition:
    if not (isinstance(item, list | tuple) and len(item) == 3 and isinstance(item[0], str)):
        raise _malformed(item)
    column, operator, value = item
    if not isinstance(operator, str) or operator not in _OPERATORS:
        raise ValueError(f"A filter's operator must be one of {', '.join(_OPERATORS)}, but got {item!r}.")
    is_single = isinstance(value, str | bytes | bytearray | Mapping | pa.Scalar)
    is_many = isinstance(value, Collection | pa.Array | pa.ChunkedArray) and not is_single
    if operator in ("in", "not in"):
        if not is_many:
            raise ValueError(f"{operator!r} needs a list or a set, but got {item!r}. Write [{value!r}].")
    elif is_many or plain(value) is None:
        raise ValueError(
            f"{operator!r} needs one value that is not None, but got {item!r}. Use 'in' or 'not in' with a "
            "list, which may hold None."
        )
    try:
        values = ValueSet(value if is_many else [value])
    except TypeError as error:
        raise ValueError(
            f"filters cannot compare a column with lists or dicts, but got {item!r:.200}. Pass single "
            "values, or use a predicate."
        ) from error
    return Condition(column, "=" if operator == "==" else operator, values)


def _malformed(received: Any) -> ValueError:
    return ValueError(
        "filters must be a list of (column, operator, value), which must all hold, or a list of such lists, "
        f"of which one must, or a pyarrow.compute.Expression, but got {received!r}. "
        "For example: [('year', '>=', 2020)]."
    )
