"""`make_reader` and `make_batch_reader`: Petastorm's readers, with exact epochs."""

from __future__ import annotations

import dataclasses
import inspect
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

import fsspec
import pyarrow.compute
import pyarrow.fs

from petastorm_repeat._adapters.python import reader_converter
from petastorm_repeat._agreement import Agreement, place_in_process_group
from petastorm_repeat._checks import whole_number
from petastorm_repeat._columns.conversion.jagged import Jagged
from petastorm_repeat._formats.reader_state import VERSION, described
from petastorm_repeat._opening import open_parquet, with_named_fills
from petastorm_repeat._operators.base import BadRow
from petastorm_repeat._operators.ngram.definition import NGram, within_row_groups
from petastorm_repeat._operators.predicates import PredicateBase
from petastorm_repeat._options import (
    DEFAULT_MEMORY_LIMIT,
    OnBadRow,
    PoolType,
    RaggedFormat,
    ReaderOptions,
    TimeUnit,
    shard_options,
    shuffle_options,
)
from petastorm_repeat._order.options import Remainder
from petastorm_repeat._order.state import State
from petastorm_repeat._petastorm.arguments import (
    LOCAL_DISK_CACHE,
    NULL_CACHE,
    CacheType,
    chosen_pool,
    chosen_seed,
    make_cache,
)
from petastorm_repeat._petastorm.parquet_dataset import ParquetDataset
from petastorm_repeat._runtime.cursor import Cursor
from petastorm_repeat._runtime.runtime import Runtime
from petastorm_repeat._runtime.stats import Stats, stats_of
from petastorm_repeat._schema.images import MAX_IMAGE_PIXELS
from petastorm_repeat._schema.pack import Pack
from petastorm_repeat._schema.transform import TransformSpec
from petastorm_repeat._schema.unischema import Unischema, UnischemaField
from petastorm_repeat._sources.cache.base import CacheBase, NullCache
from petastorm_repeat._sources.layouts.listing import Listing
from petastorm_repeat._sources.parquet.selection import select_groups
from petastorm_repeat._sources.parquet.selectors import RowGroupSelectorBase
from petastorm_repeat._sources.tables import StorageOptions, TableObject, TableVersion, open_dataset
from petastorm_repeat.workers_pool.dummy_pool import DummyPool
from petastorm_repeat.workers_pool.process_pool import ProcessPool
from petastorm_repeat.workers_pool.thread_pool import ThreadPool

__all__ = [
    "LOCAL_DISK_CACHE",
    "NULL_CACHE",
    "Jagged",
    "Pack",
    "Reader",
    "Stats",
    "make_batch_reader",
    "make_reader",
    "normalize_dataset_url_or_urls",
]

Location: TypeAlias = str | os.PathLike | Sequence[str | os.PathLike] | TableObject
SchemaFields: TypeAlias = Sequence[str | UnischemaField] | NGram
Filters: TypeAlias = (
    Sequence[tuple[str, str, Any]] | Sequence[Sequence[tuple[str, str, Any]]] | pyarrow.compute.Expression
)
ImageSizes: TypeAlias = Mapping[str, tuple[int, int] | None]
FileSystem: TypeAlias = pyarrow.fs.FileSystem | fsspec.AbstractFileSystem

_OF_ROW_READERS = {"batch_size": None, "drop_final_batch": False, "decode_codecs": True}


def make_reader(
    dataset_url: Location,
    schema_fields: SchemaFields | None = None,
    reader_pool_type: PoolType = "thread",
    workers_count: int | None = 10,
    pyarrow_serialize: bool = False,
    results_queue_size: int = 50,
    seed: int | None = None,
    shuffle_rows: bool = False,
    shuffle_row_groups: bool = True,
    shuffle_row_drop_partitions: int = 1,
    predicate: PredicateBase | None = None,
    rowgroup_selector: RowGroupSelectorBase | None = None,
    num_epochs: int | None = 1,
    cur_shard: int | None = None,
    shard_count: int | None = None,
    shard_seed: int | None = None,
    cache_type: CacheType | None = NULL_CACHE,
    cache_location: str | os.PathLike | None = None,
    cache_size_limit: int | None = None,
    cache_row_size_estimate: int | None = None,
    cache_extra_settings: Mapping[str, Any] | None = None,
    hdfs_driver: Literal["libhdfs", "libhdfs3"] = "libhdfs3",
    transform_spec: TransformSpec | None = None,
    filters: Filters | None = None,
    storage_options: StorageOptions | None = None,
    zmq_copy_buffers: bool = True,
    filesystem: FileSystem | None = None,
    convert_early_to_numpy: bool = False,
    *,
    shuffle_buffer_size: int = 0,
    file_shuffle_shift_ratio: float = 0.0,
    row_id_field: str | None = None,
    fill_nulls: Mapping[Any, Any] | None = None,
    shard_remainder: Remainder = "keep",
    require_non_empty: bool = True,
    reshard_each_epoch: bool = False,
    virtual_shards: int | None = None,
    ragged_fields: Sequence[str] = (),
    int96_unit: TimeUnit = "ns",
    table_version: TableVersion | None = None,
    split: str | None = None,
    subset: str | None = None,
    decode_images: ImageSizes | None = None,
    max_image_pixels: int = MAX_IMAGE_PIXELS,
    on_bad_row: OnBadRow = "raise",
    max_bad_rows: int = 100,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
    ragged_format: RaggedFormat = "rows",
    stack_fields: Mapping[str, str | Sequence[str]] | None = None,
    group_by: str | Sequence[str] | None = None,
    since_version: int | None = None,
    pack: Pack | None = None,
) -> Reader:
    """Open a Petastorm dataset or plain Parquet for reading row by row, as decoded named tuples.

    Every pass delivers each selected row once. The seed, the epoch, the shard and the shuffle options fix
    the order; the pool, its size and the cache do not change it.

    Args:
        dataset_url: A folder, a file, a glob or a list of them, as URLs or paths. Or a table: a
            Delta folder or `DeltaTable`, or an Iceberg `Table`, scan or metadata file.
        schema_fields: The fields to read: names, regular expressions, UnischemaFields, or members of structs
            such as "ctx.hour". None reads all. An `NGram` makes each element a sequence of consecutive rows.
        reader_pool_type: Where rows are decoded and your functions run. "process" uses up to one process
            for each core, which helps Python code that holds the GIL. "dummy" uses the calling thread, and
            reads nothing ahead.
        workers_count: The most threads or processes that work at once. It never changes the order. None
            takes this rank's share of the machine's cores.
        pyarrow_serialize: Accepted for Petastorm's sake. It changes nothing.
        results_queue_size: The most chunks of rows that are read ahead. A limit in bytes applies too.
        seed: Fixes the order of every epoch. If it is None, one is drawn.
        shuffle_rows: Shuffles the rows inside each row group.
        shuffle_row_groups: Shuffles the order of the row groups.
        shuffle_row_drop_partitions: Cuts each row group into this many runs, which are shuffled like row
            groups. Each group is then read that many times.
        predicate: Keeps the rows that it accepts; see the `predicates` module.
        rowgroup_selector: Keeps the row groups that a stored index names; see the `selectors` module.
        num_epochs: How many passes one iteration makes. None is endless.
        cur_shard: Which shard to read, from 0. Shards need no seed, and differ in length by at most a row
            before a predicate is applied.
        shard_count: Into how many shards the rows are divided.
        shard_seed: An old name for `seed`.
        cache_type: "local-disk" keeps row groups in a folder once they have been read.
        cache_location: The cache's folder.
        cache_size_limit: The most bytes that the cache holds.
        cache_row_size_estimate: The expected size of a row, in bytes.
        cache_extra_settings: Further arguments of `LocalDiskCache`.
        hdfs_driver: Accepted for Petastorm's sake. HDFS is always read through libhdfs.
        transform_spec: A function that is applied to each row, and how it changes the schema. If it has a
            `batch_format`, it gets many rows at a time.
        filters: Conditions such as `[("year", ">=", 2020)]`, which must all hold, or a list of such lists,
            of which one must hold, or a `pyarrow.compute.Expression`. Files and row groups that cannot
            match are not read.
        storage_options: Settings of the store's client, such as its endpoint and keys. Or a function that
            returns them, which is called again whenever the store refuses the keys, as when they expire.
        zmq_copy_buffers: Accepted for Petastorm's sake. It changes nothing.
        filesystem: A pyarrow or fsspec file system to use in place of the one that the URL names.
        convert_early_to_numpy: Accepted for Petastorm's sake. It changes nothing.
        shuffle_buffer_size: Shuffles the rows of whole row groups: at least two groups, and at least this
            many rows. 0 turns it off.
        file_shuffle_shift_ratio: Rotates each epoch's order of row groups by this fraction, from 0 to 1,
            so that replicas with one seed start apart.
        row_id_field: Adds an int64 field of this name, with the row's position in the whole dataset. It
            needs every file's footer, so under a filter on partitions it changes a seed's order.
        fill_nulls: The values that replace nulls, inside lists too. A key is a column's name, a pattern, or
            one of the types `float`, `int`, `str` and `list`. A name beats a pattern, which beats a type. NaN
            makes floats of integers. Predicates still see the nulls.
        shard_remainder: "drop" makes all shards equally long by leaving out a row of the longer ones,
            another in each epoch. "pad" adds a row to the shorter ones, with the field `is_padding` true.
        require_non_empty: Whether a shard with no rows is an error. An empty dataset that is not sharded
            gives a warning.
        reshard_each_epoch: Gives each shard other rows in each epoch. It needs a `seed`, and `set_epoch`
            on every worker before each iteration.
        virtual_shards: Cuts the rows into this many stretches of storage, and takes a row from each in turn.
            The order is then the same on any `shard_count` that divides it, and one state resumes on all.
            `shuffle_buffer_size` is the total over the stretches. Several workers need a `seed`.
        ragged_fields: List columns whose rows may differ in length inside a batch, as names or patterns.
        int96_unit: The unit of Spark's and Hive's int96 timestamps. "ns" holds only the years 1677 to 2262.
            "us" and "ms" hold any year, and drop the finer digits. A table's own type overrules it.
        table_version: The version of a Delta table, the snapshot id of an Iceberg table, or a datetime, which
            is in UTC unless it has a zone. None opens the latest, or the one that a table object is at.
        split: One split of a folder in Hugging Face's layout, such as "train", or "all" for every split. A
            folder with several splits needs it.
        subset: One configuration of such a folder, as its card names it. None reads the card's default.
        decode_images: Columns of image files, as bytes or as Hugging Face stores them, each with a `(height,
            width)` to resize to, or None. They come upright, as RGB `uint8`.
        max_image_pixels: An image file that declares more pixels than this is a bad row, and is not decoded.
        on_bad_row: What becomes of a row that cannot be decoded or transformed. "skip" leaves it out, so the
            length is unknown. "pad" puts a row with `is_padding` true in its place. `bad_rows` lists them.
        max_bad_rows: How many different rows may be skipped or padded before it is an error.
        memory_limit: The most bytes of rows and decoders that a loop over the reader holds. A
            `shuffle_buffer_size` of more than a sixteenth of it comes on top. It never changes the order.
        ragged_format: How a batch holds a ragged field. "rows" gives an array or a tensor for each row.
            "offsets" gives one `Jagged`, which is much faster. TensorFlow gives a `RaggedTensor` for both.
        stack_fields: From the name of a new field to the columns that it replaces, as a pattern or a list of
            names and patterns. Numbers become a matrix of (rows, columns) in NumPy's common type, with NaN
            for a null among floats. Lists become one `Jagged`, column after column, as TorchRec lays them
            out; in TensorFlow, a `RaggedTensor` of (rows, columns, None). It applies after the transform.
        group_by: Makes each sample all the rows with one value of these columns, in the order of storage.
            Those columns stay single values, and every other field becomes ragged. Batch sizes, shuffle
            buffers and lengths then count groups.
        since_version: Reads only the rows that were appended to a table after that Delta version or Iceberg
            snapshot id, up to `table_version`. A commit in between that changed or removed rows is an error.
            With no new rows the reader is empty, whatever `require_non_empty` says.
        pack: Makes each sample a `Pack` of tokens, from the rows that are selected. Batch sizes, shuffle
            buffers and lengths then count packs.

    Returns:
        A `Reader`. Use it in a `with` block, or call `stop()` when you are done.

    Raises:
        ValueError: An argument is not valid, or names a field that the data lacks.
        OSError: The dataset cannot be found or read.
        NoDataAvailableError: There are fewer rows than shards.
    """
    return _opened(dataset_url, {**locals(), **_OF_ROW_READERS}, batched=False)


def make_batch_reader(
    dataset_url_or_urls: Location,
    schema_fields: SchemaFields | None = None,
    reader_pool_type: PoolType = "thread",
    workers_count: int | None = 10,
    results_queue_size: int = 50,
    seed: int | None = None,
    shuffle_rows: bool = False,
    shuffle_row_groups: bool = True,
    shuffle_row_drop_partitions: int = 1,
    predicate: PredicateBase | None = None,
    rowgroup_selector: RowGroupSelectorBase | None = None,
    num_epochs: int | None = 1,
    cur_shard: int | None = None,
    shard_count: int | None = None,
    shard_seed: int | None = None,
    cache_type: CacheType | None = NULL_CACHE,
    cache_location: str | os.PathLike | None = None,
    cache_size_limit: int | None = None,
    cache_row_size_estimate: int | None = None,
    cache_extra_settings: Mapping[str, Any] | None = None,
    hdfs_driver: Literal["libhdfs", "libhdfs3"] = "libhdfs3",
    transform_spec: TransformSpec | None = None,
    filters: Filters | None = None,
    storage_options: StorageOptions | None = None,
    zmq_copy_buffers: bool = True,
    filesystem: FileSystem | None = None,
    convert_early_to_numpy: bool = False,
    *,
    shuffle_buffer_size: int = 0,
    file_shuffle_shift_ratio: float = 0.0,
    row_id_field: str | None = None,
    fill_nulls: Mapping[Any, Any] | None = None,
    shard_remainder: Remainder = "keep",
    require_non_empty: bool = True,
    reshard_each_epoch: bool = False,
    virtual_shards: int | None = None,
    batch_size: int | None = None,
    drop_final_batch: bool = False,
    decode_codecs: bool = False,
    ragged_fields: Sequence[str] = (),
    int96_unit: TimeUnit = "ns",
    table_version: TableVersion | None = None,
    split: str | None = None,
    subset: str | None = None,
    decode_images: ImageSizes | None = None,
    max_image_pixels: int = MAX_IMAGE_PIXELS,
    on_bad_row: OnBadRow = "raise",
    max_bad_rows: int = 100,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
    ragged_format: RaggedFormat = "rows",
    stack_fields: Mapping[str, str | Sequence[str]] | None = None,
    group_by: str | Sequence[str] | None = None,
    since_version: int | None = None,
    pack: Pack | None = None,
) -> Reader:
    """Open Parquet for reading in batches, as named tuples of NumPy columns.

    Every pass delivers each selected row once, and no batch holds rows of two epochs. The seed, the epoch,
    the shard and the shuffle options fix the order; the pool, its size and the cache do not change it.

    These arguments are as for `make_reader`: reader_pool_type, workers_count, results_queue_size, seed,
    shuffle_rows, shuffle_row_groups, shuffle_row_drop_partitions, predicate, rowgroup_selector, num_epochs,
    cur_shard, shard_count, shard_seed, cache_type, cache_location, cache_size_limit, cache_row_size_estimate,
    cache_extra_settings, hdfs_driver, filters, storage_options, zmq_copy_buffers, filesystem,
    convert_early_to_numpy, shuffle_buffer_size, file_shuffle_shift_ratio, row_id_field, fill_nulls,
    shard_remainder, require_non_empty, reshard_each_epoch, virtual_shards, ragged_fields, int96_unit,
    table_version, split, subset, decode_images, max_image_pixels, on_bad_row, max_bad_rows, memory_limit,
    ragged_format, stack_fields, group_by, since_version and pack.

    Args:
        dataset_url_or_urls: A folder, a file, a glob or a list of them, as URLs or paths. Or a table: a
            Delta folder or `DeltaTable`, or an Iceberg `Table`, scan or metadata file.
        schema_fields: The fields to read, as for `make_reader`, but no `NGram`. None reads all.
        transform_spec: A function that is applied to each row group, and how it changes the schema.
        batch_size: The rows in each batch. None makes each row group a batch.
        drop_final_batch: Drops each epoch's last batch if it is short.
        decode_codecs: Decodes a Petastorm dataset's arrays and images. Without it they are stored bytes.

    Returns:
        A `Reader`. Use it in a `with` block, or call `stop()` when you are done.

    Raises:
        ValueError: An argument is not valid, or names a field that the data lacks.
        OSError: The dataset cannot be found or read.
        NoDataAvailableError: There are fewer rows than shards.
    """
    return _opened(dataset_url_or_urls, locals(), batched=True)


def normalize_dataset_url_or_urls(dataset_url_or_urls: Location) -> str | list[Any]:
    """The URL, or the list of URLs, without a trailing slash.

    Args:
        dataset_url_or_urls: A URL or a path, or a list of them that is not empty.

    Raises:
        ValueError: It is anything else.
    """
    if isinstance(dataset_url_or_urls, str | os.PathLike):
        return os.fspath(dataset_url_or_urls).removesuffix("/")
    if isinstance(dataset_url_or_urls, list | tuple) and dataset_url_or_urls:
        return [normalize_dataset_url_or_urls(url) for url in dataset_url_or_urls]
    raise ValueError(f"The dataset must be a URL, a path or a list of them, but got {dataset_url_or_urls!r}.")


class Reader:
    """An iterator over `num_epochs` exact passes. Threads may share it; once exhausted it needs `reset()`.

    Datasets and loaders made from it have cursors of their own and never move this one. It can be pickled,
    and keeps working in a forked child. `make_reader` and `make_batch_reader` are the usual way to open
    one; the constructor also takes a cache of your own.

    These arguments are as for `make_batch_reader`: schema_fields, seed, shuffle_rows, shuffle_row_groups,
    shuffle_row_drop_partitions, predicate, rowgroup_selector, num_epochs, cur_shard, shard_count,
    transform_spec, filters, shard_seed and convert_early_to_numpy.

    Args:
        pyarrow_filesystem: The file system that holds the data.
        dataset_path: A folder, a file, a glob or a list of them, on that file system. Or a table.
        reader_pool: A pool from `workers_pool`, which gives the type and the number of workers.
        cache: Keeps row groups once they have been read.
        worker_class: Must be None.
        is_batched_reader: Whether elements are batches, as from `make_batch_reader`, or rows.
        **options: The keyword-only arguments of `make_reader`, or for batches of `make_batch_reader`.

    Attributes:
        schema: The fields of each element, after any transform. Its `class_names` maps each column that
            Hugging Face's `datasets` wrote as class labels to the list of their names.
        ngram: The `NGram`, with its patterns resolved, or None.
        batched_output: Whether elements are batches. `is_batched_reader` is the same.
        num_epochs: The passes in one iteration, or None if it is endless.
        ragged_fields: The list columns whose rows may differ in length inside a batch.
        dataset: The files and their footers.
        cache: The cache.
    """

    ventilator = None  # Petastorm's name for its scheduler. An order is planned here, not scheduled.

    def __init__(
        self,
        pyarrow_filesystem: FileSystem | None,
        dataset_path: Location,
        schema_fields: SchemaFields | None = None,
        seed: int | None = None,
        shuffle_rows: bool = False,
        shuffle_row_groups: bool = True,
        shuffle_row_drop_partitions: int = 1,
        predicate: PredicateBase | None = None,
        rowgroup_selector: RowGroupSelectorBase | None = None,
        reader_pool: ThreadPool | ProcessPool | DummyPool | None = None,
        num_epochs: int | None = 1,
        cur_shard: int | None = None,
        shard_count: int | None = None,
        cache: CacheBase | None = None,
        worker_class: None = None,
        transform_spec: TransformSpec | None = None,
        is_batched_reader: bool = False,
        filters: Filters | None = None,
        shard_seed: int | None = None,
        convert_early_to_numpy: bool = False,
        **options: Any,
    ):
        given, make = dict(locals()), make_batch_reader if is_batched_reader else make_reader
        defaults = {name: each.default for name, each in inspect.signature(make).parameters.items()}
        if unknown := sorted(options.keys() - (make.__kwdefaults__ or {}).keys()):
            raise TypeError(
                f"{unknown} are unknown arguments of a {'batch' if is_batched_reader else 'row'} reader. "
                f"It takes the keyword-only arguments of {make.__name__}."
            )
        pool = dict(
            zip(("reader_pool_type", "workers_count"), chosen_pool(reader_pool, worker_class), strict=True)
        )
        arguments = {
            **_OF_ROW_READERS,
            **defaults,
            **given,
            **options,
            **pool,
            "filesystem": pyarrow_filesystem,
        }
        checked = _checked(arguments, batched=bool(is_batched_reader))
        self._open(
            _listed(dataset_path, arguments, checked), checked, NullCache() if cache is None else cache
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._release_when_unused()

    def __iter__(self) -> Reader:
        return self

    def __next__(self) -> Any:
        return self._cursor.__next__()

    def next(self) -> Any:
        """The next element, as `next(reader)` gives it. After an error it raises that error again."""
        return self._cursor.__next__()

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self.stop()
        self.join()
        self.cleanup_cache()

    @property
    def num_rows(self) -> int | None:
        """The rows of one whole epoch in this shard; None where only reading them would tell."""
        return replace(self._runtime.pipeline, batch=None).count(self._runtime.clock.upcoming(1)).elements

    @property
    def seed(self) -> int:
        """The seed that was given, or else the one that was drawn or loaded."""
        return self._runtime.clock.seed

    @property
    def table_version(self) -> int | None:
        """The Delta version or the Iceberg snapshot id that is read; None if the data has none."""
        return self.dataset.listing.table_version

    @property
    def bad_rows(self) -> list[BadRow]:
        """The `file`, `row` and `cause` of each row that `on_bad_row` has met so far, in this process."""
        return self._runtime.pipeline.bad_rows

    @property
    def current_epoch(self) -> int:
        """The epoch of the last element that `next` returned; before the first, that of the next pass."""
        return self._cursor.epoch

    @property
    def last_row_consumed(self) -> bool:
        """Whether `next` has raised StopIteration."""
        return self._cursor.state.has_ended

    @property
    def has_loaded_state(self) -> bool:
        """Whether `next` will go on from a state that has been loaded, and has not been called since."""
        return not self._cursor.has_begun and self._cursor.state is self._runtime.clock.loaded

    @property
    def stopped(self) -> bool:
        """Whether `stop` has been called."""
        return self._runtime.pool.stopped

    @property
    def diagnostics(self) -> dict[str, int]:
        """How many chunks of rows are being read ahead for `next`, as `output_queue_size`."""
        return {} if self._runtime.pool.kind == "dummy" else {"output_queue_size": self._cursor.queued or 0}

    def stats(self, *, reset: bool = False) -> Stats:
        """Where the time has gone, for this reader and its datasets and loaders. `print` shows a table.

        Args:
            reset: Starts all counts again from zero afterwards, as after a warm-up.

        Returns:
            The rows, bytes and seconds of each of its `steps`, the `waited_seconds` of the consumer, and a
            sentence of `advice` that names the `limit` and the remedy.
        """
        stats = stats_of(self._runtime.pool, self._runtime.pipeline)
        if reset:
            self._runtime.pool.meter.reset()
        return stats

    def reset(self) -> None:
        """Start `num_epochs` whole passes again, as new epochs. It works at any time, and forgets a state.

        Raises:
            RuntimeError: The reader has been stopped.
        """
        self._runtime.check_running()
        self._runtime.reset()
        self._restart(None)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, for this reader and its datasets and loaders.

        A loaded state that lies in that same epoch is kept. Otherwise it also resets.

        Args:
            epoch: The epoch's number, from 0.
        """
        epoch, runtime = whole_number("epoch", epoch, minimum=0), self._runtime
        runtime.check_running()
        runtime.set_epoch(epoch)
        self._restart(runtime.clock.loaded)

    def epoch(self, epoch: int) -> Iterable[Any]:
        """The elements of one epoch. Every loop over them is the same, and moves neither cursor nor count.

        Args:
            epoch: The epoch's number, from 0.
        """
        return _Epoch(self, self._runtime, whole_number("epoch", epoch, minimum=0))

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Where reading stands, as values that JSON can hold.

        A signal handler may call it. An element counts as read once it has been handed over, so a handler
        that interrupts a training step should pass `consumed`.

        Args:
            consumed: None means the place of this reader's own cursor. A number means the place that many
                rows into the latest iteration, be that of a dataset, a loader or the reader itself. Use it
                behind anything that reads ahead.

        Raises:
            ValueError: That iteration went through a step that drops or reorders rows unseen, such as
                tf.data's `filter`, or it has fewer rows than `consumed`. Or `consumed` is None while a
                dataset or a loader is in the middle of a loop.
        """
        runtime = self._runtime
        if consumed is None and self._is_read_ahead:
            raise ValueError(
                "A dataset or loader reads this reader through a WeightedSamplingReader, ahead of your loop, "
                "so its state would leave out rows. Use petastorm_repeat.mix, which has a state. For the "
                "start of the next epoch, call reset() first."
            )
        if consumed is None and not self._cursor.has_begun:
            runtime.check_not_read_elsewhere()
        rest = self._cursor.rest() if consumed is None else runtime.rest_after(consumed, self._cursor)
        return runtime.save(replace(rest, has_ended=False))

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Continue from a state: `next` goes on there, and so does the next loader's loop or new dataset.

        Args:
            state: What `state_dict` returned, which continues in exactly the order of the run that saved
                it. Or the list of all workers' states, whatever their number was, of which this reader
                takes a balanced share.

        Raises:
            ValueError: The state is damaged, or was saved with other data or options.
        """
        self._runtime.check_running()
        self._fit_to(state)
        rest = replace(self._runtime.parse(state), has_ended=False)
        self._runtime.set(rest, resume=True)
        self._restart(rest)

    def stop(self) -> None:
        """End all reading, by this reader's datasets and loaders too, and let its threads end."""
        self._runtime.stop()

    def join(self) -> None:
        """Wait for the threads of a stopped reader to end."""
        self._runtime.pool.join()

    def cleanup_cache(self) -> None:
        """Delete what a disk cache wrote, unless another reader still uses it."""
        if hasattr(self.cache, "cleanup"):
            self.cache.cleanup()

    def _open(self, listing: Listing, options: ReaderOptions, cache: CacheBase) -> None:
        selection = select_groups(listing, options)
        self.cache, self.dataset = cache, ParquetDataset(selection.manifest.listing, selection.manifest)
        self._attach(open_parquet(selection, options, cache))
        self._options = with_named_fills(options, self._runtime)

    def _fit_to(self, state: Any) -> None:
        """A state whose windows end with their row groups goes on so, unless the NGram says otherwise."""
        if self.ngram is None or self.ngram.span_row_groups is not None or not hasattr(self, "_options"):
            return
        old, saved = self._runtime, described(state, "NGram")
        assert old.describe is not None
        ours = old.describe(VERSION)["NGram"]
        if saved != ours and saved in (
            ours.replace(", None, []", ""),
            ours.replace(", None, [", ", False, ["),
        ):
            options = replace(self._options, ngram=within_row_groups(self._options.ngram))
            self._open(self.dataset.listing, options, self.cache)
            old.stop()

    def _attach(self, runtime: Runtime) -> None:
        self._runtime, pipeline = runtime, runtime.pipeline
        self._cursor, self._is_read_ahead = Cursor(runtime, pipeline, reader_converter(pipeline)), False
        self.schema: Unischema = pipeline.output.schema
        self.ngram: NGram | None = pipeline.output.ngram
        self.num_epochs, self.ragged_fields = pipeline.passes, pipeline.output.ragged_fields
        self.batched_output = self.is_batched_reader = pipeline.batch is not None
        self._release_when_unused()

    def _restart(self, start: State | None) -> None:
        old, pipeline = self._cursor, self._runtime.pipeline
        self._cursor = Cursor(self._runtime, pipeline, reader_converter(pipeline), start)
        self._is_read_ahead = False
        old.close_when_idle()

    def _release_when_unused(self) -> None:
        # TensorFlow keeps a dataset's functions, and so the runtime, for as long as the process lives.
        weakref.finalize(self, self._runtime.release).atexit = False


class _Epoch:
    def __init__(self, reader: Reader, runtime: Runtime, epoch: int):
        self._reader, self._runtime, self._epoch = reader, runtime, epoch

    def __iter__(self) -> Iterator[Any]:
        runtime, pipeline = self._runtime, self._runtime.pipeline
        start = runtime.clock.at_epoch(self._epoch, 1)
        yield from Cursor(runtime, pipeline, reader_converter(pipeline), start, uses_clock=False)


def _opened(location: Location, arguments: Mapping[str, Any], *, batched: bool) -> Reader:
    """`arguments` are those of `make_batch_reader`, by name."""
    options, reader = _checked(arguments, batched=batched), Reader.__new__(Reader)
    listing = _listed(location, arguments, options)
    names = ("type", "location", "size_limit", "row_size_estimate", "extra_settings")
    cache = make_cache(*(arguments[f"cache_{name}"] for name in names))
    reader._open(listing, options, cache)  # noqa: SLF001  A second constructor.
    return reader


def _checked(arguments: Mapping[str, Any], *, batched: bool) -> ReaderOptions:
    given, fields = SimpleNamespace(**arguments), arguments["schema_fields"]
    as_given = {
        each.name: arguments[each.name]
        for each in dataclasses.fields(ReaderOptions)
        if each.name in arguments
    }
    worked_out = {
        "batched": batched,
        "schema_fields": None if isinstance(fields, NGram) else fields,
        "ngram": fields if isinstance(fields, NGram) else None,
        "seed": chosen_seed(given.seed, given.shard_seed),
        "shuffle": shuffle_options(
            given.shuffle_row_groups,
            given.shuffle_rows,
            given.shuffle_row_drop_partitions,
            given.shuffle_buffer_size,
            given.file_shuffle_shift_ratio,
        ),
        "shard": shard_options(
            given.cur_shard,
            given.shard_count,
            given.shard_remainder,
            given.reshard_each_epoch,
            given.virtual_shards,
        ),
        "fill_nulls": {} if given.fill_nulls is None else given.fill_nulls,
        "decode_images": {} if given.decode_images is None else given.decode_images,
        "decode_codecs": bool(given.decode_codecs),
        "pool_type": given.reader_pool_type,
        "require_non_empty": given.require_non_empty and given.since_version is None,
    }
    return ReaderOptions(**as_given | worked_out)


def _listed(location: Location, arguments: Mapping[str, Any], options: ReaderOptions) -> Listing:
    """The ranks that share a table's rows read the version that the first of them has opened."""
    given, version = SimpleNamespace(**arguments), arguments["table_version"]
    open_at = partial(
        open_dataset,
        location,
        given.filesystem,
        given.storage_options,
        split=given.split,
        subset=given.subset,
        since_version=given.since_version,
    )
    listing = open_at(table_version=version)
    if version is not None or listing.table_version is None:
        return listing
    if not 1 < options.shard.count <= place_in_process_group()[1]:
        return listing
    # By its location too, since groups of ranks may read other tables.
    version = Agreement().first(f"version of {listing.root or listing.paths}", listing.table_version)
    return listing if version == listing.table_version else open_at(table_version=version)
