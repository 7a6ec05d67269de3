"""A dataset whose calls are tf.data's own. One that would break an epoch is made otherwise, or refused."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from petastorm_repeat._adapters.tensorflow.dataset import operations, spanning_shuffle
from petastorm_repeat._adapters.tensorflow.dataset.chain import Chain
from petastorm_repeat._adapters.tensorflow.dataset.explaining import explanation
from petastorm_repeat._adapters.tensorflow.dataset.graph import chain_of
from petastorm_repeat._adapters.tensorflow.dataset.row_counts import keeps_rows
from petastorm_repeat._adapters.tensorflow.dataset.spanning_shuffle import Spacing
from petastorm_repeat._adapters.tensorflow.dataset.traits import BATCHING, Traits, flag, integer
from petastorm_repeat._adapters.tensorflow.distribution import guarded
from petastorm_repeat._adapters.tensorflow.private_api import DeferredDataset, traced_function

# A dataset asks its parent, which is of its own kind.
# ruff: noqa: SLF001

WHOLE_EPOCH = (1 << 31) - 1
_WITH_A_FUNCTION = ("map", "filter", "flat_map")
_KEEP_THE_COUNT = (*operations.KEEP_THE_ORDER, "take", "take_while", "with_options", "enumerate")
_KEEP_THE_SPACING = ("map", "prefetch", "with_options", "take", "enumerate", "cache", "shuffle")
# A later shuffle, or a later shard, may be made before these calls.
_LET_A_SHUFFLE_PASS = ("map", "filter", "prefetch", "with_options", "repeat")
_LET_A_SHARD_PASS = (*_LET_A_SHUFFLE_PASS, *BATCHING, "rebatch", "unbatch", "flat_map", "shuffle", "cache")
_TRANSFORMATIONS = [
    "batch",
    "bucket_by_sequence_length",
    "cache",
    "concatenate",
    "enumerate",
    "filter",
    "flat_map",
    "group_by_window",
    "ignore_errors",
    "interleave",
    "map",
    "padded_batch",
    "prefetch",
    "ragged_batch",
    "rebatch",
    "rejection_resample",
    "repeat",
    "scan",
    "shard",
    "shuffle",
    "skip",
    "snapshot",
    "sparse_batch",
    "take",
    "take_while",
    "unbatch",
    "unique",
    "window",
    "with_options",
]
_OWN_WAY = "For tf.data's own behaviour, make the dataset with fuse=False."

# Builds the plain dataset. Given a reason why it cannot be resumed, it builds one with a feed that says so.
Make = Callable[[str | None], tf.data.Dataset]
Arguments = Mapping[str, Any]


class Step(NamedTuple):
    """The call that made a dataset of its parent."""

    parent: PlainDataset
    call: str
    arguments: Arguments
    made: tf.data.Dataset  # It holds the trace of the call's function.

    def after(self, other: PlainDataset) -> PlainDataset:
        """The same call, on another parent."""
        if self.call in _WITH_A_FUNCTION:
            return other._replaying(self)
        return getattr(other, self.call)(**self.arguments)

    @property
    def drops_short(self) -> bool:
        return flag(self.arguments.get("drop_remainder", False)) is not False


class PlainDataset(DeferredDataset):
    def __init__(
        self,
        make: Make,
        spec: Any,
        traits: Traits,
        chain: Chain,
        plain_calls: tuple[str, ...] = (),
        step: Step | None = None,
    ):
        self._build, self._traits, self._chain = make, traits, chain
        self._plain_calls, self._step = plain_calls, step
        super().__init__(lambda: make(None), spec)

    def __iter__(self) -> Any:
        self._chain.runtime.check_running()
        return super().__iter__()

    def __len__(self) -> int:
        # Among several workers a shard's graph hides its length from Keras.
        chain = chain_of(self._as_plain())
        count = -1 if chain is None else chain.cardinality()
        return count if count >= 0 else super().__len__()

    def explain(self) -> str:
        """Where each call runs and why, what would be faster, and the reader's stats once it has any."""
        return explanation(self._chain, self._plain_calls)

    # Petastorm returns a dataset of TensorFlow 1, which has these as well.
    output_types = property(tf.compat.v1.data.get_output_types)
    output_shapes = property(tf.compat.v1.data.get_output_shapes)
    output_classes = property(tf.compat.v1.data.get_output_classes)

    def make_one_shot_iterator(self) -> Any:
        return tf.compat.v1.data.make_one_shot_iterator(self)

    def make_initializable_iterator(self, shared_name: str | None = None) -> Any:
        return tf.compat.v1.data.make_initializable_iterator(self, shared_name)

    def _plainly(self, call: str, *args: Any, **kwargs: Any) -> PlainDataset:
        arguments = inspect.signature(getattr(tf.data.Dataset, call)).bind(self, *args, **kwargs).arguments
        del arguments["self"]
        if call == "shard" and self._traits.is_random and integer(arguments["num_shards"]) != 1:
            return self._sharded(arguments)
        if call == "ignore_errors":
            return self._with_epochs_apart(call).ignore_errors(**arguments)
        if self._traits.spans_epochs and arguments.get("num_parallel_calls") is not None:
            arguments["deterministic"] = True  # Or an element could overtake those of the epoch before.
        if not self._traits.mixes_epochs(call, arguments):
            return self._after(call, arguments, lambda dataset: getattr(dataset, call)(**arguments))
        if self._step is not None and self._step.call == "repeat":
            return self._step.after(getattr(self._step.parent, call)(**arguments))
        if call == "shuffle":
            return self._shuffled(arguments)
        return self._with_epochs_apart(call)._in_each_epoch(call, arguments)

    def _after(
        self, call: str, arguments: Arguments, apply: Callable[..., tf.data.Dataset], traced: Any = None
    ) -> PlainDataset:
        """`apply` makes the call on a dataset of tf.data's. If it replays a function, `traced` holds that."""
        keeps_count = call in _KEEP_THE_COUNT and not self._traits.may_race(call, arguments)
        why = None if keeps_count else f"{call}()"
        made = apply(self._as_plain() if keeps_count else self._build(why))
        traits, build, before = self._traits.after(call, arguments), self._build, self._plain
        traced = made if traced is None else traced
        if call == "filter" and self._plain_calls[-1:] == ("enumerate",) and not traits.is_fixed:
            traits.cut.note_filter(traced_function(traced).graph)
        if keeps_count and (why := self._why_rows_change(call, traced)):
            made = operations.replay(call, traced, arguments)(build(why))
        plain = guarded(made, traits.is_sharded, traits.is_random)

        def make(why_not_resumable: str | None) -> tf.data.Dataset:
            """A child never changes its parent, so one that cannot be resumed gets a graph of its own."""
            if why_not_resumable is None or why or (source := build(why_not_resumable)) is before:
                return plain
            again = operations.replay(call, traced, arguments)(source)
            return guarded(again, traits.is_sharded, traits.is_random)

        step = Step(self, call, arguments, traced)
        return PlainDataset(make, plain.element_spec, traits, self._chain, (*self._plain_calls, call), step)

    def _replaying(self, step: Step) -> PlainDataset:
        apply = operations.replay(step.call, step.made, step.arguments)
        return self._after(step.call, step.arguments, apply, step.made)

    def _why_rows_change(self, call: str, made: tf.data.Dataset) -> str | None:
        """If a count of the rows that come out of this call may not be a count of the reader's."""
        if call == "map" and self._traits.batch_axes > 0 and not keeps_rows(made, self._spec):
            return "a map() that may change the number of rows in a batch"
        if call in ("unbatch", "rebatch") and self._traits.batch_axes < 1:
            return f"{call}() of single rows"
        return None

    def _sharded(self, arguments: Arguments) -> PlainDataset:
        """tf.data's shard takes every k-th element, so it must come before the order turns random."""
        step = self._step
        if step is not None and step.call in _LET_A_SHARD_PASS and not step.arguments.get("filename"):
            # Each shard would drop a short batch of its own.
            is_endless = integer(step.parent.cardinality()) == tf.data.INFINITE_CARDINALITY
            if is_endless or not step.drops_short:
                return step.after(step.parent.shard(**arguments))
        raise ValueError(
            "shard() cannot come here: it would divide a shuffled order, which differs between workers if "
            "they have no seed or one has peeked, so rows would be lost and repeated. Pass cur_shard and "
            f"shard_count to the reader, or call shard() before any other call but unbatch(). {_OWN_WAY}"
        )

    def _shuffled(self, arguments: Arguments) -> PlainDataset:
        step, size = self._step, integer(arguments["buffer_size"])
        size = WHOLE_EPOCH if size == tf.data.UNKNOWN_CARDINALITY else size
        if size is not None and size < 1:
            raise ValueError(f"shuffle() needs a buffer_size of at least 1, but got {size}.")
        if step is not None and step.call in _LET_A_SHUFFLE_PASS:
            return step.after(step.parent.shuffle(**arguments))
        if size is None or (spacing := self._spacing()) is None:
            return self._with_epochs_apart("shuffle").shuffle(**arguments)
        seed, readers_seed = arguments.get("seed"), self._chain.runtime.clock.given_seed
        shuffle = functools.partial(
            spanning_shuffle.shuffled,
            spacing=spacing,
            size=min(size, WHOLE_EPOCH),
            seed=readers_seed % tf.int64.max if seed is None and readers_seed is not None else seed,
            reshuffles=arguments.get("reshuffle_each_iteration") is not False,
        )
        return self._after("shuffle", arguments, shuffle)

    def _spacing(self) -> Spacing | None:
        """None where only reading would tell."""
        assert self._step is not None
        parent, call, arguments, _ = self._step
        if call == "repeat":
            length = None if parent._traits.spans_epochs else integer(parent.cardinality())
            return Spacing(length) if length and length > 0 else None
        if call not in (*_KEEP_THE_SPACING, *BATCHING, "skip") or (spacing := parent._spacing()) is None:
            return None
        if call in _KEEP_THE_SPACING:
            return spacing
        number = integer(arguments["count" if call == "skip" else "batch_size"])
        if number is None or number < 0:
            return None
        rows = number * spacing.element_rows
        if call == "skip":
            return spacing._replace(skipped_rows=spacing.skipped_rows + rows)
        return spacing._replace(element_rows=rows)

    def _with_epochs_apart(self, wanted: str) -> Any:
        """The same calls as an EpochDataset, in which each epoch ends in a short batch of its own."""
        step = self._step
        assert step is not None
        if step.call in (*_LET_A_SHUFFLE_PASS, "flat_map", "unbatch", "shuffle"):
            return step.after(step.parent._with_epochs_apart(wanted))
        if step.parent._traits.spans_epochs:
            is_batching = step.call in (*BATCHING, "rebatch") and not step.drops_short
            can_part = step.call == "window" or (is_batching and integer(step.arguments["batch_size"]))
        else:
            can_part = step.call not in ("cache", "snapshot", "concatenate", "rejection_resample")
        if not can_part:
            raise misplaced(wanted, step.call)
        return step.parent._with_epochs_apart(wanted)._in_each_epoch(step.call, step.arguments, step.made)


def misplaced(call: str, earlier: str) -> ValueError:
    if call == "ignore_errors":
        return ValueError(
            f"ignore_errors() cannot follow this {earlier}(): it would retry a fault of the reader for ever. "
            f"Call it straight after the map() whose errors it should skip, and {earlier}() after both."
        )
    return ValueError(
        f"{call}() cannot follow this {earlier}(): it would mix several epochs, so each would repeat some "
        f"rows and lose others. Use a one-epoch reader, and call repeat() after {call}(). {_OWN_WAY}"
    )


def _method(call: str) -> Callable[..., PlainDataset]:
    @functools.wraps(getattr(tf.data.Dataset, call))
    def method(self: PlainDataset, *args: Any, **kwargs: Any) -> PlainDataset:
        return self._plainly(call, *args, **kwargs)

    return method


for _call in _TRANSFORMATIONS:
    setattr(PlainDataset, _call, _method(_call))
