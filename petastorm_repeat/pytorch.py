"""Loaders for PyTorch, in which every loop is whole and exact."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "petastorm_repeat.pytorch needs PyTorch: pip install torch", name=error.name
    ) from error

from petastorm_repeat._adapters.torch.base import LoaderBase
from petastorm_repeat._adapters.torch.collate import decimal_friendly_collate
from petastorm_repeat._adapters.torch.dataset import ReaderDataset
from petastorm_repeat._adapters.torch.in_memory import InMemBatchedDataLoader
from petastorm_repeat._adapters.torch.loaders import BatchedDataLoader, DataLoader
from petastorm_repeat._adapters.torch.parquet_loader import LoaderOptions, ParquetLoader, loader_of_mixture
from petastorm_repeat._checks import one_of, optional_whole_number, warn_caller, whole_number
from petastorm_repeat._options import shard_options
from petastorm_repeat.mixture import Mixture, _open_for_training
from petastorm_repeat.reader import Location, SchemaFields, make_reader

__all__ = [
    "BatchedDataLoader",
    "DataLoader",
    "InMemBatchedDataLoader",
    "LoaderBase",
    "ParquetLoader",
    "ReaderDataset",
    "decimal_friendly_collate",
    "make_parquet_loader",
]

# What to use in place of each argument of torch.utils.data.DataLoader that this loader lacks.
_IN_PLACE_OF = {
    "num_workers": "It reads in threads, and workers_count is the most that it uses.",
    "prefetch_factor": "It reads ahead by itself, and results_queue_size limits that.",
    "sampler": "It shuffles and shards by itself; see shuffle, seed, cur_shard and shard_count.",
    "batch_sampler": "It makes its own batches; see batch_size, drop_last and bucket_by.",
    "generator": "Pass seed.",
    **dict.fromkeys(
        ["persistent_workers", "worker_init_fn", "multiprocessing_context", "timeout", "in_order"],
        "It has no worker processes, so leave that out.",
    ),
    "pin_memory_device": "Pass pin_memory alone.",
}


def make_parquet_loader(
    url: Location | Mapping[str, Location] | Mixture,
    batch_size: int,
    *,
    schema_fields: SchemaFields | None = None,
    shuffle: bool = True,
    seed: int | None = 0,
    drop_last: bool = False,
    collate_fn: Callable[[list[dict[str, Any]]], Any] | None = None,
    pin_memory: bool = False,
    pad_value: float | Mapping[str, float] | None = None,
    bucket_by: str | None = None,
    weights: Mapping[str, float] | None = None,
    rows_per_epoch: int | None = None,
    **reader_options: Any,
) -> ParquetLoader:
    """Shuffled batches of a Parquet or Petastorm dataset, as dicts of tensors, on one rank or many.

    Each loop is one exact epoch. On any number of ranks that divides `virtual_shards`, a step holds the same
    rows if its batches add up to the same size, and one rank's state resumes all ranks. The rank comes from
    torch.distributed, even if that is set up later, unless you pass `cur_shard` and `shard_count`. Its
    threads end with its `with` block, with `loader.reader.stop()`, or when it is garbage collected.

    Args:
        url: A folder, a file, a glob or a list of them, as URLs or paths. Or a table, as for `make_reader`.
            Or a dict of such locations by name, which are mixed by `weights`. Or what `mix` returned, whose
            readers then choose the fields, the shuffle and the shard.
        batch_size: The rows in each batch of each rank.
        schema_fields: The fields to read, as for `make_reader`. None reads all. With an `NGram`, a batch is a
            dict from each step to its fields.
        shuffle: False gives the order of storage, on a single rank. `virtual_shards` is then the number of
            ranks, so pass it if a state must resume on more.
        seed: Fixes the order of every epoch. It must be the same on all ranks.
        drop_last: Drops the end of each epoch, so that every batch is full. Without it, every row comes once,
            the ranks' last batches may differ in size, and each batch has the field `is_padding`. That is
            false unless `batch_size` is 1 on several ranks, or a reader's option asks for "pad".
        collate_fn: Makes a batch of a list of row dicts. It runs in several threads at once.
        pin_memory: Puts the tensors in pinned memory, if there is a CUDA device.
        pad_value: Pads lists of numbers to each batch's longest. A dict gives each column its own value.
        bucket_by: A column of lists, arrays or text. Rows of like length in it share a batch. The steps
            then depend on the number of ranks.
        weights: For a dict of locations, each one's share of the rows, as for `mix`.
        rows_per_epoch: For a dict of locations, the length of an epoch over all ranks, as for `mix`.
        **reader_options: Further arguments of `make_reader`, except `num_epochs`, `reshard_each_epoch` and
            `on_bad_row="skip"`. They hold for all locations, but versions are then dicts by name. By default,
            `shuffle_buffer_size` is as many rows as fill 128 MB over all ranks, and `virtual_shards` is 32.
            Both are lower where `memory_limit` needs that. `workers_count` is this rank's share of the cores.

    Raises:
        TypeError: An argument is unknown.
        ValueError: An argument is not valid, `drop_last` would drop every row, or the ranks of
            torch.distributed differ in their seed, options or files.
    """
    for name in sorted(reader_options.keys() - inspect.signature(make_reader).parameters.keys()):
        remedy = _IN_PLACE_OF.get(name, "It takes its own arguments, and those of make_reader.")
        raise TypeError(f"make_parquet_loader has no argument {name!r}. {remedy}")
    if "num_epochs" in reader_options:
        raise ValueError(
            "make_parquet_loader takes no num_epochs, since each loop is one epoch. Leave it out."
        )
    remainder = reader_options.pop("shard_remainder", None)
    one_of("shard_remainder", remainder, (None, "drop") if drop_last else (None, "keep", "pad", "drop"))
    if pin_memory and not torch.cuda.is_available():
        warn_caller("pin_memory=True has no effect, since there is no CUDA device.")
    if collate_fn is not None and not callable(collate_fn):
        raise ValueError(f"collate_fn must be a function or None, but got {collate_fn!r}.")
    if reader_options.get("shuffle_buffer_size") and not shuffle:
        raise ValueError("shuffle=False leaves no use for shuffle_buffer_size. Drop one.")
    rank, ranks = reader_options.pop("cur_shard", None), reader_options.pop("shard_count", None)
    shard = shard_options(rank, ranks, "keep", False, reader_options.pop("virtual_shards", None))
    options = LoaderOptions(
        batch_size=whole_number("batch_size", batch_size, minimum=1),
        shuffle=bool(shuffle),
        drop_last=bool(drop_last),
        collate_fn=collate_fn,
        pin_memory=bool(pin_memory) and torch.cuda.is_available(),
        pad_value=pad_value,
        bucket_by=bucket_by,
        place=None if ranks is None else (shard.index, shard.count),
        virtual_shards=shard.virtual or None,
        shuffle_buffer_size=optional_whole_number(
            "shuffle_buffer_size", reader_options.pop("shuffle_buffer_size", None), minimum=0
        ),
        table_version=reader_options.pop("table_version", None),
        shard_remainder="drop" if drop_last else remainder,
        has_flag=not drop_last,
    )
    if isinstance(url, Mixture):
        unset = (
            schema_fields,
            remainder,
            ranks,
            options.shuffle_buffer_size,
            options.table_version,
            weights,
            rows_per_epoch,
        )
        if seed != 0 or shard.virtual or reader_options or any(each is not None for each in unset):
            raise ValueError(
                "A mixture is open already, so make_parquet_loader takes only the arguments that shape its "
                "batches. Give the others to its readers."
            )
        return loader_of_mixture(url, options)
    arguments: dict[str, Any] = {
        "schema_fields": schema_fields,
        "seed": seed,
        "shuffle_row_groups": shuffle,
        "workers_count": None,
    }
    open_reader = partial(_open_for_training, url, weights, rows_per_epoch, **arguments | reader_options)
    return ParquetLoader(open_reader, options)
