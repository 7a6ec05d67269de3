"""The readers whose orders and states are pinned. Each takes further options, such as a seed."""

from functools import partial

import numpy as np
import pandas as pd

from petastorm_repeat import TransformSpec
from petastorm_repeat.ngram import NGram
from petastorm_repeat.predicates import (
    PredicateBase,
    in_intersection,
    in_lambda,
    in_negate,
    in_pseudorandom_split,
    in_reduce,
    in_set,
)
from petastorm_repeat.selectors import SingleIndexSelector
from tests.released.samples import ENCODED, PARTITIONED, batches, rows


class NotFifths(PredicateBase):
    def get_fields(self):
        return {"id", "label"}

    def do_include(self, values):
        return values["id"] % 5 != 0


class OwnSet(in_set):
    pass


class Above:
    def __init__(self, least):
        self.least = least

    def __call__(self, value):
        return value > self.least


def is_late(value, x):
    return (value > 6) & (x < 13.5)


def is_not(unwanted, value):
    return value != unwanted


def without_fourths(frame):
    return frame[frame["id"] % 4 != 0]


def with_evens_twice(frame):
    return pd.concat([frame, frame[frame["id"] % 2 == 0]], ignore_index=True)


def unchanged(values):
    return values


NOT_THIRDS = in_lambda(["id"], lambda value: value % 3 > 0)
LABELS = in_set({0, 2}, "label")
PREDICATES = {
    "in_lambda with numbers": NOT_THIRDS,
    "in_lambda with text": in_lambda(["split"], lambda split: split == "train"),
    "in_lambda with text and numbers": in_lambda(
        ["split", "id"], lambda split, value: split in ("train", "dev") and value > 2
    ),
    "in_lambda with a named function": in_lambda(["id", "x"], is_late),
    "in_lambda with a state": in_lambda(["id"], lambda value, state: value % state["of"] > 0, {"of": 4}),
    "in_lambda with an object": in_lambda(["id"], Above(9)),
    "in_lambda with a partial": in_lambda(["label"], partial(is_not, 1)),
    "in_set of numbers": LABELS,
    "in_set of text and null": in_set(["train", None], "split"),
    "in_set of an array": in_set(np.arange(5, 50), "id"),
    "in_set of floats": in_set([i / 2 for i in range(30)], "x"),
    "in_intersection": in_intersection([2, 5, 6], "tokens"),
    "in_negate": in_negate(in_set({1}, "label")),
    "in_reduce with all": in_reduce([LABELS, in_negate(in_set({"test"}, "split"))], all),
    "in_reduce with any": in_reduce([in_set({"test"}, "split"), NOT_THIRDS], any),
    "in_reduce with a lambda": in_reduce([LABELS, NOT_THIRDS], lambda answers: sum(answers) == 1),
    "in_pseudorandom_split of numbers": in_pseudorandom_split([0.7, 0.3], 0, "id"),
    "in_pseudorandom_split of text": in_pseudorandom_split([0.1, 0.2, 0.7], -1, "text"),
    "own predicate": NotFifths(),
    "own subclass of in_set": OwnSet({0, 1}, "label"),
}

WINDOW = {"shuffle_buffer_size": 16}
SECOND_OF_TWO = {"cur_shard": 1, "shard_count": 2}


def ngrams(overlap=True, **options):
    """The argument for the windows that were then the default is the upgrade step of 0.3.0."""
    ngram = NGram({0: ["id", "x"], 1: ["id"]}, 1, "id", overlap, span_row_groups=False)
    return rows(schema_fields=ngram, **options)


def shard_of_three(index, make=rows, **options):
    return partial(make, cur_shard=index, shard_count=3, **options)


READERS = {
    "default": rows,
    "no shuffle": partial(rows, shuffle_row_groups=False),
    "shuffle_rows": partial(rows, shuffle_rows=True),
    "shuffle_rows alone": partial(rows, shuffle_rows=True, shuffle_row_groups=False),
    "drop partitions": partial(rows, shuffle_row_drop_partitions=3),
    "drop partitions, shuffle_rows": partial(rows, shuffle_row_drop_partitions=2, shuffle_rows=True),
    "drop partitions alone": partial(rows, shuffle_row_drop_partitions=2, shuffle_row_groups=False),
    "window": partial(rows, **WINDOW),
    "window of 1": partial(rows, shuffle_buffer_size=1),
    "window of 2": partial(rows, shuffle_buffer_size=2),
    "window of all": partial(rows, shuffle_buffer_size=1000),
    "window alone": partial(rows, shuffle_row_groups=False, **WINDOW),
    "window, drop partitions": partial(rows, shuffle_row_drop_partitions=2, **WINDOW),
    "shift": partial(rows, file_shuffle_shift_ratio=0.4),
    "shift alone": partial(rows, file_shuffle_shift_ratio=0.7, shuffle_row_groups=False),
    "shift of 1": partial(rows, file_shuffle_shift_ratio=1, **WINDOW),
    "two epochs": partial(rows, num_epochs=2, **WINDOW),
    "endless": partial(rows, num_epochs=None, **WINDOW),
    "endless, predicate": partial(rows, num_epochs=None, predicate=NOT_THIRDS, **WINDOW),
    "dummy pool": partial(rows, reader_pool_type="dummy", **WINDOW),
    **{
        f"shard {index}, {remainder}": shard_of_three(index, shard_remainder=remainder, shuffle_rows=True)
        for remainder in ("keep", "drop", "pad")
        for index in range(3)
    },
    **{
        f"shard, {remainder}, predicate": partial(
            rows, cur_shard=index, shard_count=2, shard_remainder=remainder, predicate=NOT_THIRDS, **WINDOW
        )
        for remainder, index in (("keep", 1), ("drop", 0), ("pad", 1))
    },
    **{
        f"reshard {index}, {remainder}": shard_of_three(
            index, shard_remainder=remainder, reshard_each_epoch=True, seed=11, num_epochs=3, **WINDOW
        )
        for remainder, index in (("keep", 0), ("keep", 1), ("keep", 2), ("drop", 0), ("pad", 2))
    },
    **{name: partial(rows, predicate=predicate, **WINDOW) for name, predicate in PREDICATES.items()},
    "filters": partial(rows, filters=[("id", ">=", 9), ("label", "!=", 1)], **WINDOW),
    "filters, either": partial(rows, filters=[[("id", "<", 20)], [("split", "in", {"test", "x"})]], **WINDOW),
    "filters, shard": partial(rows, filters=[("id", ">=", 15)], **SECOND_OF_TWO, **WINDOW),
    "partitions": partial(rows, PARTITIONED, **WINDOW),
    "partitions, filters": partial(rows, PARTITIONED, filters=[("shelf", "!=", "b")], **WINDOW),
    "partitions, filters, row ids": partial(
        rows, PARTITIONED, filters=[("shelf", "!=", "b")], row_id_field="row", **WINDOW
    ),
    "partitions, predicate": partial(rows, PARTITIONED, predicate=in_set({"b", "d"}, "shelf"), **WINDOW),
    "encoded": partial(rows, ENCODED, **WINDOW),
    "selector": partial(rows, ENCODED, rowgroup_selector=SingleIndexSelector("by_tens", [1, 4]), **WINDOW),
    "row transform": partial(rows, transform_spec=TransformSpec(unchanged), **WINDOW),
    "NGram": partial(ngrams, shuffle_rows=True),
    "NGram, no overlap": partial(ngrams, False, **WINDOW),
    "NGram, shard, drop partitions": partial(ngrams, shuffle_row_drop_partitions=2, **SECOND_OF_TWO),
    "NGram, predicate": partial(ngrams, predicate=NotFifths(), **WINDOW),
    "batches": batches,
    "batches, shuffle_rows": partial(batches, shuffle_rows=True),
    "batches, drop partitions": partial(batches, shuffle_row_drop_partitions=2),
    "batches, window": partial(batches, **WINDOW),
    "batches, window, predicate": partial(batches, predicate=NOT_THIRDS, **WINDOW),
    "batches, own predicate": partial(batches, predicate=NotFifths(), shuffle_rows=True),
    "batches, shard, pad": shard_of_three(2, batches, shard_remainder="pad"),
    "batches, shard, drop": shard_of_three(0, batches, shard_remainder="drop"),
    "batch_size": partial(batches, batch_size=4, num_epochs=2, **WINDOW),
    "batch_size, shard, pad": shard_of_three(2, batches, batch_size=3, shard_remainder="pad"),
    "drop_final_batch": partial(batches, batch_size=4, drop_final_batch=True, num_epochs=2, **WINDOW),
    "drop_final_batch, predicate": partial(
        batches, batch_size=4, drop_final_batch=True, predicate=NOT_THIRDS, **WINDOW
    ),
    "batch transform": partial(batches, transform_spec=TransformSpec(without_fourths), shuffle_rows=True),
    "batch transform, fewer rows": partial(
        batches, batch_size=5, transform_spec=TransformSpec(without_fourths), **WINDOW
    ),
    "batch transform, more rows": partial(
        batches, batch_size=5, transform_spec=TransformSpec(with_evens_twice), **WINDOW
    ),
}
