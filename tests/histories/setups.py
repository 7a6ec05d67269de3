"""The readers and consumers that histories are drawn over."""

from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf
import torch
from hypothesis import strategies as st

from petastorm_repeat import TransformSpec, make_batch_reader, make_petastorm_dataset, make_reader
from petastorm_repeat.ngram import NGram
from petastorm_repeat.predicates import in_lambda
from petastorm_repeat.pytorch import DataLoader, ReaderDataset
from tests.support.images import file_of, picture

GROUP_SIZES = {47: [7, 1, 11, 4, 9, 2, 13], 3: [2, 1]}  # by the number of rows
LARGEST_GROUP = max(GROUP_SIZES[47])
PADDING = -1


def is_wanted(number):
    return number % 4 != 1


def copies_of(number):
    return (1, 2, 0, 1, 1)[number % 5]


def drop_and_double(frame):
    places = [place for place, number in enumerate(frame["id"]) for _ in range(copies_of(number))]
    return frame.iloc[places].reset_index(drop=True)


def is_readable(number):
    return number % 6 != 2


def draw_into(row, rng):
    return {**row, "drawn": rng.random()}


COLUMNS = {
    "parity": lambda number: number % 2,
    "drawn": float,
    "image": lambda number: file_of(picture(3, 4), "PNG") if is_readable(number) else b"broken",
}
IMAGES = {"schema_fields": ["id", "image"], "decode_images": {"image": (2, 2)}}
PAIRS = NGram({0: ["id"], 1: ["id"]}, 99, "id", span_row_groups=True, group_by="parity")
FEATURES = {
    None: {"schema_fields": ["id"]},
    "random": {"schema_fields": ["id", "drawn"], "transform_spec": TransformSpec(draw_into, with_rng=True)},
    "skip": {**IMAGES, "on_bad_row": "skip"},
    "pad": {**IMAGES, "on_bad_row": "pad"},
    "series": {"schema_fields": PAIRS},
}


class Drawn(int):
    """An id that differs from itself with another random draw."""

    __hash__ = int.__hash__

    def __new__(cls, number, draw=None):
        drawn = super().__new__(cls, number)
        drawn.draw = draw
        return drawn

    def __eq__(self, other):
        return int(self) == int(other) and getattr(other, "draw", self.draw) == self.draw


def rows_of(element):
    """The ids in a row or batch of any framework, with PADDING for a row that stands for none."""
    element = element.get(0, element) if isinstance(element, dict) else element  # An NGram's first step.
    columns = element if isinstance(element, dict) else element._asdict()
    ids, is_padding = (np.ravel(np.asarray(columns.get(name, False))) for name in ("id", "is_padding"))
    ids = np.where(is_padding, PADDING, ids).tolist()
    return list(map(Drawn, ids, np.ravel(np.asarray(columns["drawn"])))) if "drawn" in columns else ids


def read_rows(elements):
    return [row for element in elements for row in rows_of(element)]


@dataclass(frozen=True)
class Setup:
    """What all workers of a job have in common."""

    stored_rows: int
    is_batched: bool
    has_predicate: bool
    has_transform: bool
    options: dict
    feature: str | None = None

    def open(self, urls, index=0, count=1, **changes):
        options = {
            **self.options,
            **FEATURES[self.feature],
            "require_non_empty": False,
            "workers_count": 2,
            **changes,
        }
        if count > 1:
            options.update(cur_shard=index, shard_count=count)
        if self.has_predicate:
            options["predicate"] = in_lambda(["id"], is_wanted)
        if self.has_transform:
            options["transform_spec"] = TransformSpec(drop_and_double)
        return (make_batch_reader if self.is_batched else make_reader)(urls[self.stored_rows], **options)

    @property
    def selected(self):
        ids = [n for n in range(self.stored_rows) if is_wanted(n) or not self.has_predicate]
        if self.feature in ("skip", "pad"):
            ids = list(filter(is_readable, ids))
        if self.feature == "series":
            ids = [n for n in ids if any(later > n and later % 2 == n % 2 for later in ids)]
        return [n for n in ids for _ in range(copies_of(n) if self.has_transform else 1)]

    @property
    def num_epochs(self):
        return self.options["num_epochs"]

    @property
    def drops_batches(self):
        return self.options.get("drop_final_batch", False)

    @property
    def has_length(self):
        if self.feature in ("skip", "series"):
            return self.feature == "series"
        return self.options["shard_remainder"] != "keep" or not (self.has_predicate or self.has_transform)

    def most_missing(self, workers):
        """The rows that so many workers may leave out of an epoch between them."""
        short_batches = workers * (self.options["batch_size"] - 1) if self.drops_batches else 0
        return short_batches + (workers - 1) * (self.options["shard_remainder"] == "drop")


def rarely():
    return st.sampled_from([False, False, True])


@st.composite
def setups(draw, keeps_all=False):
    """With `keeps_all`, none of the options that deal, drop or pad rows is drawn."""
    is_batched, seed = draw(st.booleans()), draw(st.sampled_from([0, 7, None, None, 2**53 + 1]))
    remainder = "keep" if keeps_all else draw(st.sampled_from(["keep", "keep", "drop", "pad"]))
    options = {
        "seed": seed,
        "num_epochs": draw(st.integers(1, 3)),
        "reader_pool_type": draw(st.sampled_from(["dummy", "thread"])),
        "shuffle_row_groups": not draw(rarely()),
        "shuffle_rows": draw(st.booleans()),
        "shuffle_row_drop_partitions": draw(st.sampled_from([1, 1, 3])),
        "shuffle_buffer_size": draw(st.sampled_from([0, 8])),
        "shard_remainder": remainder,
        "reshard_each_epoch": not keeps_all and seed is not None and draw(rarely()),
    }
    if is_batched and (size := draw(st.sampled_from([None, 3, 5]))):
        options.update(batch_size=size, drop_final_batch=not keeps_all and draw(st.booleans()))
    has_transform = is_batched and remainder == "keep" and draw(rarely())
    fitting = {
        "random": not is_batched,
        "skip": remainder == "keep" and not has_transform,
        "pad": not has_transform,
        "series": not is_batched,
    }
    feature = draw(st.sampled_from([None, None, *filter(fitting.get, fitting)]))
    stored_rows = draw(st.sampled_from([47] * 7 + [3]))
    return Setup(stored_rows, is_batched, draw(rarely()), has_transform, options, feature)


@tf.autograph.experimental.do_not_convert
def unchanged(element):
    return element


def passed_through(dataset, calls):
    for call in calls:
        dataset = dataset.map(unchanged) if call == "map" else dataset.prefetch(1)
    return dataset


@dataclass(frozen=True)
class Consumer:
    kind: str  # "reader", "loader", "torch dataset" or "tf dataset"
    batch_size: int | None = None
    buffer: int = 0  # shuffling_queue_capacity, or the size of a dataset's shuffle()
    shuffle_seed: int | None = None
    before_shuffle: tuple[str, ...] = ()
    after_batch: tuple[str, ...] = ()

    def on(self, reader, shard=None):
        """What a program would loop over."""
        if self.kind == "reader":
            return reader
        if self.kind == "loader":
            return DataLoader(reader, self.batch_size, shuffling_queue_capacity=self.buffer)
        if self.kind == "torch dataset":
            dataset = ReaderDataset(reader, self.batch_size, shuffling_queue_capacity=self.buffer)
            return torch.utils.data.DataLoader(dataset, batch_size=None)
        dataset = make_petastorm_dataset(reader)
        if reader.batched_output and (self.buffer or self.batch_size):
            dataset = dataset.unbatch()
        dataset = passed_through(dataset.shard(*shard) if shard else dataset, self.before_shuffle)
        if self.buffer:
            dataset = dataset.shuffle(self.buffer, self.shuffle_seed)
        return passed_through(
            dataset.batch(self.batch_size) if self.batch_size else dataset, self.after_batch
        )

    @property
    def capacity(self):
        return 0 if self.kind == "tf dataset" else self.buffer

    @property
    def order(self):
        """The simplest consumer that gets the same rows in the same order."""
        if not self.buffer:
            return READER
        if self.kind == "tf dataset":
            return Consumer(self.kind, None, self.buffer, self.shuffle_seed)
        return Consumer("loader", 16, self.buffer)

    def suited_to(self, capacity):
        """What one shuffling loader has begun, no loader of another capacity may go on with."""
        return replace(self, buffer=capacity) if capacity and self.capacity else self


READER = Consumer("reader")

batch_sizes = st.sampled_from([1, 2, 4, 7])
capacities = st.sampled_from([0, 0, 12, 30])  # Above the reader's own buffer, or they would do nothing.
harmless_calls = st.sampled_from([(), (), ("map",), ("prefetch",), ("map", "prefetch")])
loaders = st.builds(Consumer, st.just("loader"), batch_sizes, capacities)
torch_datasets = st.builds(Consumer, st.just("torch dataset"), st.none() | batch_sizes, capacities)
tf_datasets = st.builds(
    Consumer,
    st.just("tf dataset"),
    st.none() | batch_sizes,
    st.sampled_from([0, 0, 5, 100]),
    st.sampled_from([None, 3]),
    harmless_calls,
    harmless_calls,
)
kinds = [st.just(READER), loaders, loaders, torch_datasets, tf_datasets, tf_datasets]
consumers = st.sampled_from(kinds).flatmap(lambda kind: kind)
