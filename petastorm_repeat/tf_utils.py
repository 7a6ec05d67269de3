"""Readers as `tf.data` datasets."""

from __future__ import annotations

import datetime
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from petastorm_repeat._adapters.python import element_maker
from petastorm_repeat._adapters.tensorflow.dataset.batches import Batching, batched_dataset
from petastorm_repeat._adapters.tensorflow.dataset.chain import Chain
from petastorm_repeat._adapters.tensorflow.dataset.epoch_dataset import dataset_of
from petastorm_repeat._adapters.tensorflow.dataset.graph import build
from petastorm_repeat._adapters.tensorflow.tensors import QUEUE_SIZE_OP, next_tensors
from petastorm_repeat._checks import whole_number
from petastorm_repeat._opening import open_foreign, runtime_of
from petastorm_repeat._operators.fields import ngram_schemas
from petastorm_repeat._operators.ngram.definition import NGram, resolved
from petastorm_repeat._options import DEFAULT_SHUFFLE_BYTES, Bytes
from petastorm_repeat._petastorm.petastorm_reader import Remade
from petastorm_repeat._schema.unischema import Unischema
from petastorm_repeat._sources.foreign import AnyReader
from petastorm_repeat.mixture import Mixture, _open_for_training
from petastorm_repeat.reader import Location, SchemaFields, make_reader

__all__ = [
    "RANDOM_SHUFFLING_QUEUE_SIZE",
    "date_to_nsec_from_epoch",
    "make_namedtuple_tf_ngram",
    "make_parquet_dataset",
    "make_petastorm_dataset",
    "tf_tensors",
]

RANDOM_SHUFFLING_QUEUE_SIZE = QUEUE_SIZE_OP
_SHARED_CHAIN = "_petastorm_repeat_chain"


def make_petastorm_dataset(
    reader: AnyReader | Callable[[], AnyReader], *, fuse: bool = True, vectorize: bool = False
) -> tf.data.Dataset:
    """A dataset of the reader's named tuples. Every iteration is whole, whatever became of earlier ones.

    It remembers where its epochs end: `shuffle` stays inside each epoch, `shard` divides by storage position,
    and `cardinality` is right whenever the count is known. docs/tensorflow.md has the rules for each call.

    Args:
        reader: One of our readers, one of Petastorm's own, or a function that makes either. If it has a
            loaded state, every iteration of this dataset is the rest of that state.
        fuse: False gives a plain dataset, on which every call is tf.data's own.
        vectorize: Runs a `map` or a `filter` of rows on whole batches, where that gives the same values.
            `dataset.explain()` says which do. A checkpoint restores only with the same setting.

    Raises:
        ValueError: `reader` is not a reader, has a column that no tensor can hold, or `vectorize` is given
            without `fuse`.
        RuntimeError: The reader has been stopped.
    """
    if vectorize and not fuse:
        raise ValueError("vectorize=True needs fuse=True, but got fuse=False. Leave out one of them.")
    chain = replace(_chain(reader), vectorizes=bool(vectorize))
    if chain.pipeline.output.is_flat:
        raise ValueError("Pack(flatten=True) makes batches that cannot be cut up. Use make_parquet_dataset.")
    return dataset_of(chain) if fuse else build(chain, "a dataset with fuse=False")


def make_parquet_dataset(
    url: Location | Mapping[str, Location],
    batch_size: int,
    *,
    schema_fields: SchemaFields | None = None,
    label: str | Sequence[str] | None = None,
    parser_fn: Callable[[dict[str, Any]], Any] | None = None,
    num_epochs: int | None = 1,
    shuffle: bool = True,
    shuffle_buffer_size: int | None = None,
    shuffle_seed: int | None = None,
    num_parallel_reads: int | None = None,
    drop_final_batch: bool = False,
    pad_value: float | str | bytes | Mapping[str, Any] | None = None,
    pad_at_start: bool = False,
    bucket_by: str | None = None,
    batches_per_sort: int | None = None,
    vectorize: bool = False,
    weights: Mapping[str, float] | None = None,
    rows_per_epoch: int | None = None,
    **reader_options: Any,
) -> tf.data.Dataset:
    """Shuffled batches of a Parquet or Petastorm dataset, as dicts of columns or `(features, label)`.

    The order is: shuffle within each epoch, repeat, `parser_fn` on each row, batch. So every epoch is exact,
    a batch may span two, and `drop_final_batch` drops only the very last. The dataset owns its reader.

    Args:
        url: A folder, a file, a glob or a list of them, as URLs or paths. Or a table, as for `make_reader`.
            Or a dict of such locations by name, which are mixed by `weights`.
        batch_size: The rows in each batch.
        schema_fields: The fields to read, as for `make_reader`. None reads all.
        label: A column, which makes each element `(features, label)`. A list of columns gives a dict of
            labels. With `parser_fn` it names a key of that function's result.
        parser_fn: A TensorFlow function of one row's dict. It runs row by row; a `map` on the batches is
            faster, and so is `vectorize`.
        num_epochs: The passes in one iteration. None is endless, and makes the batch dimension static.
        shuffle: False gives the order in which the rows are stored.
        shuffle_buffer_size: How many rows are shuffled at once. By default as many as fill 128 MB, counting
            all stored columns, so a smaller dataset is shuffled whole.
        shuffle_seed: The same seed gives the same batches. Each iteration of the dataset is a new epoch.
            None draws one, or is 0 for a dict of locations on several workers, which need the same.
        num_parallel_reads: The reader's `workers_count`, by default this worker's share of the cores. It
            never changes the order.
        drop_final_batch: Drops the one short batch at the very end, and makes the batch dimension static.
        pad_value: Pads each batch to its own longest sample. A dict gives each column its own value.
        pad_at_start: Puts the padding before the values.
        bucket_by: A column of lists, arrays or text. Rows of like length in it share a batch.
        batches_per_sort: Over how many batches `bucket_by` sorts, 50 by default. More pads less, but makes
            the same samples meet more often.
        vectorize: Runs `parser_fn` on whole batches, where that gives the same values.
        weights: For a dict of locations, each one's share of the rows, as for `mix`.
        rows_per_epoch: For a dict of locations, the length of an epoch over all workers, as for `mix`.
        **reader_options: Further arguments of `make_reader`, such as `filters` or `cur_shard`.

    Raises:
        ValueError: An argument is not valid, or `drop_final_batch` would drop every row.
    """
    if isinstance(url, Mixture):
        raise TypeError(
            "make_parquet_dataset opens locations, but got a mixture. Pass a dict of them with weights, or "
            "use make_petastorm_dataset."
        )
    for name in sorted(reader_options.keys() - inspect.signature(make_reader).parameters.keys()):
        raise TypeError(
            f"make_parquet_dataset has no argument {name!r}. It takes its own, and those of make_reader."
        )
    batching = Batching(
        batch_size,
        label,
        parser_fn,
        drop_final_batch,
        pad_value,
        pad_at_start,
        bucket_by,
        batches_per_sort,
        shuffle,
    )
    if shuffle_buffer_size and not shuffle:
        raise ValueError(
            f"shuffle=False leaves no use for shuffle_buffer_size={shuffle_buffer_size}. Drop one."
        )
    aliases = {
        "seed": shuffle_seed,
        "workers_count": None if _is_autotune(num_parallel_reads) else num_parallel_reads,
    }
    chosen = {"shuffle_row_groups": shuffle, **reader_options}
    for name, value in aliases.items():
        if value is not None and chosen.setdefault(name, value) != value:
            raise ValueError(f"{name} was given twice, as {value!r} and {chosen[name]!r}. Pass it once.")
    is_sized_for_it = shuffle and shuffle_buffer_size is None
    buffer_size = (
        Bytes(DEFAULT_SHUFFLE_BYTES)
        if is_sized_for_it
        else whole_number("shuffle_buffer_size", shuffle_buffer_size or 0, minimum=0)
    )
    chosen = {"workers_count": None, **chosen, "num_epochs": num_epochs, "shuffle_buffer_size": buffer_size}
    if isinstance(url, Mapping) or weights is not None or rows_per_epoch is not None:
        chosen.setdefault("virtual_shards", None if shuffle else chosen.get("shard_count") or 1)
        if chosen.get("seed") is None and chosen.get("shard_count") not in (None, 1):
            chosen["seed"] = 0  # The workers share one order.
        reader = _open_for_training(url, weights, rows_per_epoch, schema_fields=schema_fields, **chosen)
    else:
        reader = make_reader(url, schema_fields, **chosen)
    return batched_dataset(replace(_chain(reader), vectorizes=bool(vectorize)), batching)


def tf_tensors(reader: AnyReader, shuffling_queue_capacity: int = 0, min_after_dequeue: int = 0) -> Any:
    """Tensors of a TensorFlow 1 graph that hold the reader's next element at each `session.run`.

    A second call for the same reader goes on where the first stands. The end of the data is an
    `OutOfRangeError`; a call made after that, or after `reader.reset()`, begins a whole iteration.

    Args:
        reader: One of our readers, or one of Petastorm's own.
        shuffling_queue_capacity: How many rows are shuffled at once, inside each epoch. No queue runner
            is needed.
        min_after_dequeue: At most the capacity. The buffer is kept full, which satisfies any minimum.

    Raises:
        RuntimeError: Eager execution is on.
        ValueError: A capacity is given for a batch reader, or is below `min_after_dequeue`.
    """
    if runtime_of(reader) is None and hasattr(reader, "__dict__"):
        # Another library's reader has no runtime in which the calls could meet.
        chain = vars(reader)[_SHARED_CHAIN] = vars(reader).get(_SHARED_CHAIN) or _chain(reader)
    else:
        chain = _chain(reader)
    return next_tensors(chain, shuffling_queue_capacity, min_after_dequeue)


def date_to_nsec_from_epoch(dt: datetime.date) -> int:
    """Nanoseconds since 1970 of a date or a time, in whole seconds.

    Args:
        dt: The date or time. One without a zone is taken as UTC.
    """
    if isinstance(dt, datetime.datetime) and dt.tzinfo is not None:
        dt = dt.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    return int(np.datetime64(dt, "s").astype(np.int64)) * 10**9


def make_namedtuple_tf_ngram(unischema: Unischema, ngram: NGram, *args: Any, **kargs: Any) -> dict[int, Any]:
    """An NGram's dict of rows, from each step to a named tuple.

    Args:
        unischema: The schema of a row.
        ngram: Says which fields each step has.
        *args: The values of all steps, in order.
        **kargs: In their place, a dict of fields under each step's number as text.
    """
    ngram = resolved(ngram, unischema)
    if not kargs:
        return element_maker(unischema, ngram)(args)
    schemas = ngram_schemas(ngram, unischema)
    return {step: schema.make_namedtuple_tf(**kargs.get(str(step), {})) for step, schema in schemas.items()}


def _is_autotune(value: Any) -> bool:
    return isinstance(value, int) and value == tf.data.AUTOTUNE


def _chain(given: Any) -> Chain:
    make = given if callable(given) and not _is_reader(given) else None
    reader = given if make is None else make()
    if not _is_reader(reader):
        raise ValueError(
            "make_petastorm_dataset needs a reader, or a function that makes one, but got "
            f"{reader!r:.200}. Open the data with make_reader, or call make_parquet_dataset with its URL."
        )
    runtime, owner = runtime_of(reader), reader
    if runtime is None:
        runtime = open_foreign(reader, None if make is None else Remade(reader, make), enforces_types=True)
        owner = _Owner()
        weakref.finalize(owner, runtime.release).atexit = False
    runtime.check_running()
    return Chain.of(runtime, owner)


def _is_reader(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("schema", "batched_output", "__next__"))


class _Owner:
    """Lives as long as any dataset over a sequential reader."""
