"""What finished blocks hold, once the rows have been transformed, stacked and grouped."""

from __future__ import annotations

from dataclasses import replace

import pyarrow as pa

from petastorm_repeat._columns.conversion.jagged import JaggedField
from petastorm_repeat._columns.types.leaves import leaves_of
from petastorm_repeat._operators.fields import PADDING_FIELD, Fields
from petastorm_repeat._operators.stack import Stack
from petastorm_repeat._options import ReaderOptions
from petastorm_repeat._runtime.pipeline import Output
from petastorm_repeat._samples.packs.fields import FinishPacks
from petastorm_repeat._schema.unischema import Unischema, UnischemaField


def output_of(fields: Fields, stack: Stack, shuffles_stored_rows: bool, options: ReaderOptions) -> Output:
    output = _of_rows(fields, shuffles_stored_rows, options)
    if stack.stacks:
        output = _stacked(output, stack)
    if options.group_by:
        output = _grouped(output, options.group_by)
    stacked = {each.field.name for each in stack.stacks if each.has_lists}
    jagged = {
        field.name: JaggedField(
            tuple(leaves_of(field, output.arrow_types.get(field.name))),
            name not in output.group_fields,
            len(field.shape) - 2 if name in stacked else None,
        )
        for field in output.fields
        for name in [field.name.partition("/")[2] if output.ngram else field.name]
        if name in stacked or (options.ragged_format == "offsets" and name in output.ragged_fields)
    }
    return replace(output, jagged=jagged)


def output_of_packs(fields: Fields, finish: FinishPacks) -> Output:
    flag = next((field.name for field in finish.fields if field.name == PADDING_FIELD), None)
    output = Output(fields.schema, None, (), {}, padding_field=flag, pack=finish.pack)
    return _with_fields(output, list(finish.fields))


def _of_rows(fields: Fields, shuffles_stored_rows: bool, options: ReaderOptions) -> Output:
    shuffled = fields.selected if shuffles_stored_rows else [f._replace(codec=None) for f in fields.delivered]
    edited = {field[0] for field in getattr(options.transform_spec, "edit_fields", ())}
    edited.update(options.decode_images)
    types = {column.name: column.type for column in fields.arrow_schema if column.name not in edited}
    if fields.ngram is not None:
        names = {field.name: field.name.partition("/")[2] for field in fields.delivered}
        types = {name: types[plain] for name, plain in names.items() if plain in types}
    padding = PADDING_FIELD if options.has_padding else None
    shuffled_fields = {field.name: field for field in shuffled}
    ragged = tuple(name for name in fields.ragged if name in fields.schema.fields)
    return Output(fields.schema, fields.ngram, fields.delivered, shuffled_fields, types, ragged, padding)


def _stacked(output: Output, stack: Stack) -> Output:
    gone = stack.used | {each.field.name for each in stack.stacks}
    fields = [field for field in output.fields if field.name not in gone]
    lists = {each.field.name: each.list_type for each in stack.stacks if each.has_lists}
    return replace(
        _with_fields(output, [*fields, *(each.field for each in stack.stacks)]),
        arrow_types={name: kind for name, kind in output.arrow_types.items() if name not in gone} | lists,
        ragged_fields=(*(name for name in output.ragged_fields if name not in gone), *lists),
    )


def _grouped(output: Output, keys: tuple[str, ...]) -> Output:
    lists = dict.fromkeys(f.name for f in output.fields if f.name not in (*keys, output.padding_field))
    fields = [
        field._replace(shape=(None, *(field.shape or ())), codec=None) if field.name in lists else field
        for field in output.fields
    ]
    return replace(
        _with_fields(output, fields),
        shuffled_fields={field.name: field._replace(codec=None) for field in fields},
        arrow_types={
            n: pa.large_list(kind) if n in lists else kind for n, kind in output.arrow_types.items()
        },
        ragged_fields=tuple(lists),
        group_fields=frozenset(lists).difference(output.ragged_fields),
    )


def _with_fields(output: Output, fields: list[UnischemaField]) -> Output:
    schema = Unischema(output.schema._name, fields)
    vars(schema).setdefault("class_names", vars(output.schema)["class_names"])
    return replace(output, schema=schema, fields=tuple(fields))
