"""What `state_dict()` returns: a dict that JSON can hold, with these keys beside `format` and `version`.

order: The data and each option that the order depends on. For a table it has `table_version`.
shuffling_queue_capacity: The size to which a loader had widened the reader's windows, or 0.
shard: The shard's index, and the number of shards.
seed, epoch, deal: Of the first pass that is left. `deal` numbers the assignment of rows to shards.
passes, passes_done, loops_done: The passes left (null if endless), those done, and the finished iterations.
leftovers: For each interrupted pass, the ranges of positions that are left.
rows_done: The rows that the interrupted pass had delivered.
parts: The calls of `dataset.shard` that the ranges have been through, or a PyTorch worker's slice.
quotas: For a mixture, each source's rows in an epoch, and how far changes of the weights have shifted it.
ended: Whether a loader had seen the end of its loop.
digest: A hash of all the keys above. Version 1 has none.

With virtual shards, a state is that of a single worker, so any worker can take its share of the one range.
Trainer keeps it in `trainer_state.json` as `ParquetLoaderState`, and accelerate adds `accelerator_step`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from petastorm_repeat._checks import flag, integer
from petastorm_repeat._formats.fingerprints import WEIGHTS, Describe
from petastorm_repeat._formats.numbers import check_seal, portable, sealed
from petastorm_repeat._formats.ranges import OtherOperator, read_range, upgrade_range, write_range
from petastorm_repeat._operators.base import PassOperator
from petastorm_repeat._order.maps.mixture import Quotas
from petastorm_repeat._order.maps.shards import read_parts, read_shard, write_parts
from petastorm_repeat._order.maps.stride import integers
from petastorm_repeat._order.options import Shard
from petastorm_repeat._order.order import Order
from petastorm_repeat._order.state import State

FORMAT = "petastorm_repeat.reader_state"
VERSION = 2
_CAPACITY = "shuffling_queue_capacity"
_VIRTUAL, _TABLE_VERSION, _QUOTAS = "virtual_shards", "table_version", "quotas"
_REMAINDER, _KEEPING = "shard_remainder", {"keep", "pad"}
# Described only if there is one.
_OPTIONAL = (_VIRTUAL, _TABLE_VERSION, "since_version", "group_by", "pack", "on_bad_row", "mixture")
_ITERATION = (
    "seed",
    "epoch",
    "deal",
    "passes",
    "passes_done",
    "loops_done",
    "leftovers",
    "rows_done",
    "parts",
)
_KEYS = ("format", "version", "order", _CAPACITY, "shard", "ended", *_ITERATION)


def write_state(state: State, shard: Shard, describe: Describe, capacity: int = 0) -> dict[str, Any]:
    """`capacity` is the size to which a loader has widened the reader's windows, if it has."""
    head = {"format": FORMAT, "version": VERSION, "order": describe(VERSION), _CAPACITY: capacity}
    return sealed(
        {**head, "shard": [shard.index, shard.count], "ended": state.has_ended, **write_iteration(state)}
    )


def read_state(
    values: Any, order: Order, describe: Describe, capacity: int | None, own: Sequence[PassOperator] = ()
) -> tuple[Order, State]:
    """With the order of the worker that saved it. A reader takes any loader's state, so has no `capacity`."""
    if not isinstance(values, Mapping) or values.get("format") != FORMAT:
        raise ValueError(f"load_state_dict needs what state_dict() returned, but got {values!r:.200}.")
    version = values.get("version")
    if version not in (1, VERSION):
        raise ValueError(
            f"This release reads states of versions 1 and {VERSION}, but got version {version!r:.50}. "
            "Upgrade petastorm_repeat."
        )
    ours = portable(describe(int(version)))
    with damage_explained():
        keys = (*_KEYS, _QUOTAS) if _QUOTAS in values else _KEYS
        if version != 1 or "digest" in values:
            check_seal(values, keys)
        values = portable({key: values[key] for key in keys if key in values})
        values = _upgraded(values, capacity) if version == 1 else values
        ours = dict.fromkeys(_OPTIONAL) | {name: each for name, each in ours.items() if name != WEIGHTS}
        theirs = {name: values["order"].get(name) for name in ours}
    check_table_version(theirs[_TABLE_VERSION], ours[_TABLE_VERSION])
    if version == 1 and values[_CAPACITY]:
        theirs["shuffle_buffer_size"] = ours["shuffle_buffer_size"]
    if capacity is not None and values[_CAPACITY] not in (0, capacity):
        name = f"{_CAPACITY}, which widens shuffle_buffer_size,"
        theirs[name], ours[name] = values[_CAPACITY], capacity
    if (
        ours[_VIRTUAL]
        and values["shard"] == [0, 1]
        and {ours.get(_REMAINDER), theirs.get(_REMAINDER)} == _KEEPING
    ):
        theirs[_REMAINDER] = ours[_REMAINDER]  # A place in the global order is the same with padding or none.
    if differing := [name for name in ours if theirs[name] != ours[name]]:
        details = "; ".join(
            f"{name} was {theirs[name]!r:.100} and is now {ours[name]!r}" for name in differing
        )
        raise ValueError(
            f"The state was saved with other data or options: {details}. "
            "Open the reader as it was then, or start at a whole epoch with set_epoch()."
        )
    with damage_explained():
        index, count = read_shard(values["shard"])
        state = replace(read_iteration(values, order, own), has_ended=flag(values["ended"]))
        if state.passes is None and ours["num_epochs"] is not None:
            raise ValueError("endless passes do not fit num_epochs")
        shard = replace(order.shard, index=index, count=count)
        return replace(order, shard=shard).widened(integer(values[_CAPACITY])), state


def check_table_version(saved: int | str | None, opened: int | str | None) -> None:
    if saved is not None and opened is not None and saved != opened:
        raise ValueError(
            f"The state was saved at version {saved} of the table, but the reader is at version {opened}. "
            f"Open it with table_version={saved}, or start at a whole epoch with set_epoch()."
        )


def described(values: Any, name: str) -> Any:
    """Of a state, or the first of a list, that has not been checked yet. None if it has none."""
    with contextlib.suppress(KeyError, TypeError, IndexError):
        return (values[0] if isinstance(values, list | tuple) else values)["order"][name]
    return None


def described_number(values: Any, name: str) -> int | None:
    with contextlib.suppress(TypeError, ValueError):
        return integer(portable(described(values, name)), None)
    return None


def write_iteration(state: State) -> dict[str, Any]:
    return {
        "seed": state.seed,
        "epoch": state.epoch,
        "deal": state.assignment,
        "passes": state.passes,
        "passes_done": state.passes_done,
        "loops_done": state.loops_done,
        "leftovers": [list(map(write_range, ranges)) for ranges in state.remaining],
        "rows_done": state.rows_done,
        "parts": write_parts(state.parts),
        **({} if state.quotas is None else {_QUOTAS: state.quotas}),
    }


def read_iteration(values: Mapping[str, Any], order: Order, own: Sequence[PassOperator] = ()) -> State:
    passes = None if values["passes"] is None else integer(values["passes"], len(values["leftovers"]))
    return State(
        seed=integer(values["seed"], None),
        epoch=integer(values["epoch"]),
        assignment=integer(values["deal"]),
        passes=passes,
        passes_done=integer(values["passes_done"]),
        loops_done=None if values["loops_done"] is None else integer(values["loops_done"]),
        remaining=tuple(
            tuple(read_range(each, order, own) for each in ranges) for ranges in values["leftovers"]
        ),
        rows_done=integer(values["rows_done"]),
        parts=read_parts(values["parts"]),
        quotas=Quotas(*map(integers, values[_QUOTAS])) if _QUOTAS in values else None,
    )


@contextlib.contextmanager
def damage_explained() -> Iterator[None]:
    try:
        yield
    except OtherOperator as error:
        raise ValueError(str(error)) from None
    except (KeyError, TypeError, ValueError, IndexError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"The state is damaged: {problem:.200}. Load an earlier one.") from None


def _upgraded(values: Mapping[str, Any], capacity: int | None) -> dict[str, Any]:
    """Version 1 described a loader's wider windows as if they were its reader's."""
    buffer_size = values["order"]["shuffle_buffer_size"]
    leftovers = [[upgrade_range(each, buffer_size) for each in ranges] for ranges in values["leftovers"]]
    widened = buffer_size if buffer_size == capacity else 0
    return {**values, "leftovers": leftovers, "rows_done": 0, "parts": [], _CAPACITY: widened}
