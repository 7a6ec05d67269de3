"""Which files and row groups a reader needs, decided before any data is read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._columns.types.problems import check_readable, warn_of_cautions
from petastorm_repeat._operators.fields import check_names, known_fields
from petastorm_repeat._operators.predicates import PredicateBase, partition_verdict
from petastorm_repeat._options import ReaderOptions
from petastorm_repeat._schema.stored import ROWGROUPS_INDEX_KEY, load_indexes
from petastorm_repeat._schema.unischema import UnischemaField
from petastorm_repeat._sources.layouts.listing import Listing
from petastorm_repeat._sources.parquet.filters import Filters, ruled_out_by_predicate
from petastorm_repeat._sources.parquet.manifest import Manifest, load_manifest, stored_columns_of
from petastorm_repeat._sources.parquet.selectors import RowGroupSelectorBase
from petastorm_repeat._sources.stores.file_bytes import DataFile


@dataclass(frozen=True, eq=False)
class Selection:
    manifest: Manifest
    filters: Filters | None
    # One entry for each of the manifest's row groups.
    is_kept: np.ndarray
    needs_filters: np.ndarray
    needs_predicate: np.ndarray
    # Known to fail the predicate. They stay in the plan, which a seed's order depends on, but are not read.
    is_ruled_out: np.ndarray

    @property
    def is_undecided(self) -> np.ndarray:
        """The groups whose selected rows are not known until they are read."""
        return self.is_kept & (self.needs_filters | self.needs_predicate)


def select_groups(listing: Listing, options: ReaderOptions) -> Selection:
    _check_base("predicate", options.predicate, PredicateBase, "in_lambda wraps a function")
    _check_base(
        "rowgroup_selector", options.rowgroup_selector, RowGroupSelectorBase, "see the selectors module"
    )
    filters = Filters(options.filters) if options.has_filters else None
    listing = listing.with_int96_unit(options.int96_unit)
    deciding = {
        *(filters.columns if filters else ()),
        *(options.predicate.get_fields() if options.predicate else ()),
    }
    try:
        verdicts = _file_verdicts(listing, filters, options)
    except ValueError:
        # The value may fit the type that the writer recorded, though not the one guessed from folder names.
        corrected = load_manifest(listing, []).listing
        if corrected is listing:
            raise
        return select_groups(corrected, options)
    files = [file for file in listing.files if verdicts[file.path] is not False]
    # Row ids and stored indexes count over all files. With no file left, one still gives the schema.
    needs_all = options.row_id_field is not None or options.rowgroup_selector is not None
    manifest = load_manifest(listing, None if needs_all else files or listing.files[:1])
    if deciding:
        # Footers may correct what was guessed from folder names: a type, or that a column is a partition.
        corrected = _with_columns_of_unopened_files(manifest, deciding)
        if corrected is not listing:
            return select_groups(corrected, options)
    _check_columns(manifest, deciding, options)

    of_file = [verdicts[file.path] for file in manifest.files]
    is_kept = np.array([verdict is not False for verdict in of_file], bool)[manifest.group_file]
    is_kept &= manifest.group_rows > 0
    needs_predicate = np.array([verdict is None for verdict in of_file], bool)[manifest.group_file]
    is_ruled_out = np.zeros_like(is_kept)
    if options.predicate is not None:
        known = known_fields(listing.stored_schema, manifest.arrow_schema, options.decode_codecs)
        check_names("The predicate", options.predicate.get_fields(), known)
        is_ruled_out = ruled_out_by_predicate(options.predicate, manifest, known, is_kept & needs_predicate)
    if options.rowgroup_selector is not None:
        is_kept &= _selected_by_index(manifest, options.rowgroup_selector)
    needs_filters = np.zeros_like(is_kept)
    if filters is not None:
        filters.check(manifest.arrow_schema)
        for group in np.flatnonzero(is_kept).tolist():
            verdict = filters.verdict(manifest, group)
            is_kept[group], needs_filters[group] = verdict is not False, verdict is None
    return Selection(manifest, filters, is_kept, needs_filters, needs_predicate, is_ruled_out)


def _with_columns_of_unopened_files(manifest: Manifest, deciding: set[str]) -> Listing:
    """A folder's name cannot rule out a file that may hold the column itself, with other values."""
    listing, opened = manifest.listing, {file.path for file in manifest.files}
    names = deciding.intersection(listing.partition_schema.names)
    are_held = any(
        not names.isdisjoint(manifest.layout(number).leaves_of) for number in range(len(manifest.files))
    )
    doubtful = [
        file
        for file in listing.files
        if file.path not in opened and (are_held or not names <= file.partition.keys())
    ]
    return listing.with_stored_columns(stored_columns_of(listing, doubtful)) if doubtful else listing


def _check_columns(manifest: Manifest, deciding: set[str], options: ReaderOptions) -> None:
    check_readable(manifest.arrow_schema, deciding)
    warn_of_cautions(manifest.arrow_schema, deciding)
    for name, path in manifest.lost_indexes().items():
        if options.schema_fields is None or name in options.schema_fields:
            warn_caller(
                f"pandas noted the index {name!r} as a range, but {path} holds other rows than the "
                "frame did, so its values are lost. Write the frame with index=True, or name the columns "
                "that you want in schema_fields."
            )


def _check_base(name: str, value: Any, base: type, hint: str) -> None:
    if value is not None and not isinstance(value, base):
        raise ValueError(f"{name} must be derived from {base.__name__}, but got {value!r}; {hint}.")


def _file_verdicts(
    listing: Listing, filters: Filters | None, options: ReaderOptions
) -> dict[str, bool | None]:
    predicate = options.predicate
    if predicate is not None and not predicate.get_fields():
        raise ValueError(
            f"A predicate must use at least one field, but get_fields() of {predicate!r} is empty."
        )
    fields = known_fields(listing.stored_schema, listing.partition_schema, options.decode_codecs)
    by_partition: dict[tuple, bool | None] = {}

    def verdict(file: DataFile) -> bool | None:
        if filters is not None and not filters.keeps_file(listing, file):
            return False
        if predicate is None:
            return True
        partition = tuple(file.partition.items())
        if partition not in by_partition:
            by_partition[partition] = partition_verdict(predicate, listing.partition_values(file), fields)
        return by_partition[partition]

    if predicate is not None:
        _check_boolean_folders(listing, predicate, fields)
    return {file.path: verdict(file) for file in listing.files}


def _check_boolean_folders(listing: Listing, predicate: Any, fields: dict[str, UnischemaField]) -> None:
    """Refuses a predicate that tells True from False, but not the texts that folders have for them."""
    for name in set(predicate.get_fields()).intersection(listing.partition_schema.names):
        texts = {listing.partition_scalar(file, name).as_py() for file in listing.files} - {None}
        if not texts or not (texts <= {"true", "false"} or texts <= {"True", "False"}):
            continue
        spelling = ["true", "false"] if min(texts).islower() else ["True", "False"]
        as_boolean = {**fields, name: UnischemaField(name, np.bool_, ())}
        for file in {tuple(file.partition.items()): file for file in listing.files}.values():
            values = listing.partition_values(file)
            of_texts, of_booleans = (
                {partition_verdict(predicate, {**values, name: value}, kinds) for value in pair}
                for pair, kinds in ((spelling, fields), ([True, False], as_boolean))
            )
            if len(of_texts) < len(of_booleans):
                raise ValueError(
                    f"The predicate takes {name!r} for a boolean, but its folders record no type, so it is "
                    f"the text {spelling[0]!r} or {spelling[1]!r}. Compare it with that text, or use "
                    "in_set or filters, which convert it."
                )


def _selected_by_index(manifest: Manifest, selector: RowGroupSelectorBase) -> np.ndarray:
    stored = manifest.listing.sidecar.get(ROWGROUPS_INDEX_KEY)
    indexes = {} if stored is None else load_indexes(stored)
    if missing := [name for name in selector.get_index_names() if name not in indexes]:
        raise ValueError(
            f"rowgroup_selector needs the indexes {missing}, but the dataset has {sorted(indexes)}. "
            "Build them with etl.rowgroup_indexing.build_rowgroup_index."
        )
    manifest.check_index_is_current()
    return np.isin(np.arange(len(manifest.group_rows)), list(selector.select_row_groups(indexes)))
