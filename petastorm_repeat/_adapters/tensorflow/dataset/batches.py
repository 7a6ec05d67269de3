"""The pipeline of `make_parquet_dataset`: shuffle, repeat, parse each row, batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow.calls import as_written
from petastorm_repeat._adapters.tensorflow.dataset import fusing
from petastorm_repeat._adapters.tensorflow.dataset.chain import Chain
from petastorm_repeat._adapters.tensorflow.dataset.epoch_dataset import dataset_of
from petastorm_repeat._adapters.tensorflow.dataset.flat import flattened
from petastorm_repeat._adapters.tensorflow.dataset.parsed_batches import batch_parsed_rows
from petastorm_repeat._checks import optional_whole_number, whole_number
from petastorm_repeat._operators.bucket import BATCHES_PER_SORT, Bucket, bucket_field
from petastorm_repeat._operators.fields import check_names


@dataclass(frozen=True)
class Batching:
    size: int
    label: Any
    parser: Callable[[Any], Any] | None
    drops_last: bool
    pad_value: Any
    pad_at_start: bool
    bucket_by: str | None
    batches_per_sort: int | None
    shuffle: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", whole_number("batch_size", self.size, minimum=1))
        optional_whole_number("batches_per_sort", self.batches_per_sort, minimum=1)
        if self.batches_per_sort is not None and self.bucket_by is None:
            raise ValueError("batches_per_sort needs a column to sort by, but got none. Pass bucket_by too.")
        if self.pad_at_start and self.pad_value is None:
            raise ValueError("pad_at_start needs a value to pad with, but got none. Pass pad_value too.")
        if self.parser is not None and not callable(self.parser):
            raise ValueError(f"parser_fn must be a function of one row, but got {self.parser!r}.")


def batched_dataset(rows: Chain, batching: Batching) -> tf.data.Dataset:
    rows = _bucketed(rows, batching)
    _check_one_batch(rows, batching)
    is_static = batching.drops_last or rows.pipeline.passes is None
    if rows.pipeline.output.is_flat:
        return _flat(rows, batching)
    if batching.parser is not None:
        return _parsed(replace(rows, arranger=dict), batching, is_static)
    arranger: Callable[[dict[str, Any]], Any] = dict
    if batching.label is not None:
        _check_label(batching.label, [field.name for field in rows.pipeline.output.fields])
        arranger = partial(_split, label=batching.label)
    padding = {"pad_value": batching.pad_value, "pad_at_start": batching.pad_at_start}
    batches = replace(
        fusing.batched(rows, batching.size, batching.drops_last),
        arranger=arranger,
        static_batch_size=batching.size if is_static else None,
        rows_per_element=batching.size,
        padding={} if batching.pad_value is None else padding,
    )
    return dataset_of(batches)


def _flat(rows: Chain, batching: Batching) -> tf.data.Dataset:
    if batching.parser is not None:
        raise ValueError("Pack(flatten=True) makes whole batches, so use a map in place of parser_fn.")
    rows.pipeline.output.ragged_beside(batching.pad_value)  # It refuses one.
    packs = replace(rows.pipeline, output=replace(rows.pipeline.output, pack=None))
    flat = batched_dataset(replace(rows, pipeline=packs), replace(batching, label=None)).map(
        as_written(flattened)
    )
    if batching.label is None:
        return flat
    _check_label(batching.label, list(flat.element_spec))
    return flat.map(as_written(lambda columns: _split(columns, batching.label)))


def _parsed(rows: Chain, batching: Batching, is_static: bool) -> tf.data.Dataset:
    parsed = dataset_of(rows).map(batching.parser)
    if batching.label is not None:
        if not isinstance(parsed.element_spec, dict):
            raise ValueError(
                f"With label={batching.label!r}, parser_fn must return a dict, but it returned "
                f"{parsed.element_spec}. Leave label out if the function makes its own (features, label)."
            )
        _check_label(batching.label, list(parsed.element_spec))
    ragged = rows.pipeline.output.ragged_beside(batching.pad_value)
    batches = batch_parsed_rows(
        parsed, batching.size, is_static, ragged, batching.pad_value, batching.pad_at_start
    )
    if batching.label is None:
        return batches
    return batches.map(as_written(lambda columns: _split(columns, batching.label)))


def _bucketed(rows: Chain, batching: Batching) -> Chain:
    name = batching.bucket_by
    if name is None:
        return rows
    bucket = Bucket(
        bucket_field(name, rows.pipeline.output.shuffled_fields),
        batching.size,
        batching.batches_per_sort or BATCHES_PER_SORT,
        batching.shuffle,
        rows.pipeline.passes != 1,
    )
    return replace(rows, pipeline=rows.pipeline.adding(bucket))


def _check_one_batch(rows: Chain, batching: Batching) -> None:
    count = rows.cardinality()
    if batching.drops_last and 0 <= count < batching.size:
        raise ValueError(
            f"drop_final_batch=True needs at least one full batch, but there are {count} rows and "
            f"batch_size is {batching.size}. Lower batch_size, or keep the final batch."
        )


def _check_label(label: Any, names: list[str]) -> None:
    check_names("label", label if isinstance(label, list | tuple) else [label], names)


def _split(columns: dict[str, Any], label: Any) -> tuple[dict[str, Any], Any]:
    features = dict(columns)
    if isinstance(label, list | tuple):
        return features, {name: features.pop(name) for name in label}
    return features, features.pop(label)
