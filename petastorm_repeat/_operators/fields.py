"""Which columns a reader reads, and which fields it delivers."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._columns import check_fill, infer_field, stored_fill
from petastorm_repeat._columns.decoding.image_files import image_field
from petastorm_repeat._columns.nulls.fill import has_nan
from petastorm_repeat._columns.types.problems import check_readable, warn_of_cautions
from petastorm_repeat._operators.fills import filled_field, filled_schema, fills_by_name
from petastorm_repeat._operators.ngram.definition import resolved, timestamp_name
from petastorm_repeat._options import ReaderOptions
from petastorm_repeat._schema.codecs import ScalarCodec
from petastorm_repeat._schema.transform import transform_schema
from petastorm_repeat._schema.unischema import Unischema, UnischemaField, select_fields

PADDING_FIELD = "is_padding"
# Travels with every row until it is decoded, so that an error can name the file and the row.
STORED_ROW = "\0row"
PASS_KEY = "\0pass"  # Stands for the seed and the epoch, for a transform that draws random numbers.


@dataclass(frozen=True)
class Fields:
    known: Mapping[str, UnischemaField]  # every field that could be read
    selected: tuple[UnischemaField, ...]  # what a transform is given
    added: tuple[str, ...]  # fields of ours, which no file holds
    schema: Unischema  # after the transform
    ngram: Any
    fills: Mapping[str, Any]  # fill_nulls by column, as the values would be stored
    given_fills: Mapping[str, Any]  # the same, as they were given
    unfilled: Mapping[str, UnischemaField]  # `known` before the fills, as a predicate sees it
    arrow_schema: pa.Schema  # after the fills
    max_image_pixels: int
    ragged: tuple[str, ...] = ()  # ragged_fields, with its patterns resolved
    in_float_stacks: frozenset[str] = frozenset()  # Their nulls become NaN there, so they need no fill.

    @property
    def stored_names(self) -> list[str]:
        return [field.name for field in self.selected if field.name not in self.added]

    @property
    def delivered(self) -> tuple[UnischemaField, ...]:
        if self.ngram is None:
            return tuple(self.schema.fields.values())
        return ngram_fields(self.ngram, self.schema)


def ngram_schemas(ngram: Any, schema: Unischema) -> dict[int, Unischema]:
    steps = range(min(ngram.fields), max(ngram.fields) + 1)
    return {step: ngram.get_schema_at_timestep(schema, step) for step in steps}


def ngram_fields(ngram: Any, schema: Unischema) -> tuple[UnischemaField, ...]:
    """The columns of a block of windows: one for each step and field."""
    return tuple(
        field._replace(name=f"{step}/{name}")
        for step, step_schema in ngram_schemas(ngram, schema).items()
        for name, field in step_schema.fields.items()
    )


def known_fields(
    stored: Unischema | None, arrow_schema: pa.Schema, decode: bool
) -> dict[str, UnischemaField]:
    if stored is None:
        return {column.name: infer_field(column) for column in arrow_schema}
    if decode:
        return dict(stored.fields)
    return {
        name: infer_field(arrow_schema.field(name)) if name in arrow_schema.names else field
        for name, field in stored.fields.items()
    }


def plan_fields(
    stored: Unischema | None,
    arrow_schema: pa.Schema,
    options: ReaderOptions,
    members: Mapping[str, Sequence[str]],
) -> Fields:
    """`members` are the columns of `arrow_schema` that are taken out of structs."""
    unfilled = _readable(stored, arrow_schema, options, members)
    named = fills_by_name(
        options.fill_nulls,
        unfilled,
        arrow_schema,
        lambda key: matching_names("fill_nulls", [key], [*unfilled]),
    )
    known, filled = unfilled, filled_schema(arrow_schema, named)
    if changed := [new for new, old in zip(filled, arrow_schema, strict=True) if new.type != old.type]:
        known = _readable(stored, filled, options, members)
        known |= {
            column.name: filled_field(known[column.name], column)
            for column in changed
            if has_nan(named[column.name])
        }
    check_names("group_by", options.group_by, known)
    added = _added_fields(options, known)
    whole = Unischema("inferred_schema" if stored is None else stored._name, [*known.values(), *added])
    ngram = None if options.ngram is None else resolved(options.ngram, whole)
    wanted = options.schema_fields
    if ngram is not None:
        flag = [field for field in added if field.name == PADDING_FIELD]
        for step in range(min(ngram.fields), max(ngram.fields) + 1) if flag else ():
            ngram.fields[step] = [*(each for each in ngram.fields.get(step, []) if each not in flag), *flag]
        names = {timestamp_name(ngram), *(field.name for field in ngram.get_field_names_at_all_timesteps())}
        wanted = [field for name, field in whole.fields.items() if name in names]
    selected = _including(select_fields(whole, wanted), added)
    schema = selected
    if options.transform_spec is not None:
        removed = options.transform_spec.removed_fields
        kept = [field for field in added if field.name not in removed]
        schema = _including(transform_schema(selected, options.transform_spec), kept)
    for name, (struct, *_) in members.items():
        if struct in options.fill_nulls and struct not in selected.fields:
            raise ValueError(
                f"fill_nulls names the struct {struct!r}, but only its member is read. Name {name!r} there."
            )
    used = {*options.fill_nulls, *selected.fields, *options.group_by}
    named = {name: value for name, value in named.items() if name in used}
    fills = {name: stored_fill(value, known[name]) for name, value in named.items()}
    given, ours = tuple(selected.fields.values()), tuple(field.name for field in added)
    ragged = _ragged(given, schema, options)
    fields = Fields(
        known, given, ours, schema, ngram, fills, named, unfilled, filled, options.max_image_pixels, ragged
    )
    _check(fields, filled)
    warn_of_cautions(arrow_schema, fields.stored_names)
    if stored is not None:
        _warn_of_surprises(stored, fields, arrow_schema, options)
    return fields


def check_names(argument: str, names: Iterable[str], available: Iterable[str]) -> None:
    choices = list(available)
    if unknown := [name for name in names if name not in choices]:
        raise ValueError(
            f"{argument} must name fields of the dataset, but got {unknown}. Choose from {choices}."
        )


def matching_names(argument: str, patterns: Iterable[str], available: Sequence[str]) -> list[str]:
    """In the order of the patterns, and for each in that of the fields. An exact name is no pattern."""
    found: list[str] = []
    for pattern in patterns:
        matched = [pattern] if pattern in available else []
        with contextlib.suppress(re.error):
            matched = matched or list(filter(re.compile(pattern).fullmatch, available))
        check_names(argument, matched or [pattern], available)
        found += matched
    return list(dict.fromkeys(found))


def _readable(
    stored: Unischema | None, arrow_schema: pa.Schema, options: ReaderOptions, members: Collection[str]
) -> dict[str, UnischemaField]:
    check_names("decode_images", options.decode_images, arrow_schema.names)
    known = known_fields(stored, arrow_schema, options.decode_codecs)
    known |= {name: infer_field(arrow_schema.field(name)) for name in members}
    return known | {
        name: image_field(arrow_schema.field(name), size, options.max_image_pixels)
        for name, size in options.decode_images.items()
    }


def _added_fields(options: ReaderOptions, known: Mapping[str, UnischemaField]) -> list[UnischemaField]:
    added = []
    if options.row_id_field is not None:
        if options.row_id_field in (*known, PADDING_FIELD):
            raise ValueError(
                f"row_id_field must be a new name, but {options.row_id_field!r} is taken. Choose another."
            )
        added.append(UnischemaField(options.row_id_field, np.int64, ()))
    if options.has_padding:
        if PADDING_FIELD in known:
            raise ValueError(
                f"shard_remainder='pad' and on_bad_row='pad' add the field {PADDING_FIELD!r}, but the "
                "dataset has one of that name. Rename the column, or use 'drop' and 'skip'."
            )
        added.append(UnischemaField(PADDING_FIELD, np.bool_, ()))
    return added


def _including(schema: Unischema, fields: list[UnischemaField]) -> Unischema:
    missing = [field for field in fields if field.name not in schema.fields]
    return Unischema(schema._name, [*schema.fields.values(), *missing]) if missing else schema


def _check(fields: Fields, arrow_schema: pa.Schema) -> None:
    present = set(arrow_schema.names)
    if absent := [name for name in fields.stored_names if name not in present]:
        raise ValueError(
            f"The stored schema has the fields {absent}, but no data file does. "
            "Leave them out with schema_fields, or write the metadata again."
        )
    check_readable(arrow_schema, fields.stored_names)
    check_names("fill_nulls", fields.fills, arrow_schema.names)
    for name, value in fields.fills.items():
        check_fill(value, arrow_schema.field(name).type, name)


def _ragged(selected: Iterable[UnischemaField], schema: Unischema, options: ReaderOptions) -> tuple[str, ...]:
    gets_arrays = getattr(options.transform_spec, "batch_format", None) == "numpy"
    known = {field.name: field for field in selected if gets_arrays} | dict(schema.fields)
    if scalars := [name for name in options.ragged_fields if name in known and not known[name].shape]:
        raise ValueError(f"ragged_fields must name list columns, but {scalars} hold scalars. Leave them out.")
    lists = [name for name, field in known.items() if field.shape]
    return tuple(matching_names("ragged_fields", options.ragged_fields, lists))


def _warn_of_surprises(
    stored: Unischema, fields: Fields, arrow_schema: pa.Schema, options: ReaderOptions
) -> None:
    unlisted = [name for name in arrow_schema.names if name not in stored.fields]
    if unlisted and options.schema_fields is None and options.ngram is None:
        warn_caller(
            f"The files have the columns {unlisted}, which the stored schema lacks, so they are not read. "
            "Write the metadata again to include them, or pass schema_fields."
        )
    names = [name for name in fields.stored_names if name in stored.fields]
    codecs = {name: stored.fields[name].codec for name in names if name not in options.decode_images}
    encoded = [name for name, codec in codecs.items() if not isinstance(codec, ScalarCodec | None)]
    if encoded and not options.decode_codecs:
        warn_caller(
            f"make_batch_reader delivers the fields {encoded} of this Petastorm dataset as their stored "
            "bytes. Pass decode_codecs=True, or use make_reader, to have them decoded."
        )
