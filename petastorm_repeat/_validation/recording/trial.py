"""Drives a pipeline for some epochs, and stops one that would never end."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from petastorm_repeat._validation.recording.recorder import Recorder

# A pass is given up once it holds this many epochs; that is enough to name the fault.
_MOST_EPOCHS_IN_A_PASS = 100


def run_epochs(
    pipeline: Any,
    watch: Callable[..., Any],
    recorder: Recorder,
    rows: int | None,
    epochs: int,
    epoch_size: int | None,
) -> None:
    """`watch` records into `recorder`, and `rows` is the size of an epoch, if it is known."""
    make = pipeline if callable(pipeline) and not isinstance(pipeline, Iterable) else lambda: pipeline
    if epoch_size is not None:
        for _ in watch(make(), epoch_size=epoch_size):
            if recorder.rows >= epochs * epoch_size:
                break
        return
    for _ in range(epochs):
        source = make()
        if getattr(source, "last_row_consumed", False):
            source.reset()
        if _is_endless(source):
            raise ValueError("The pipeline is endless, so its epochs cannot be told apart. Pass epoch_size.")
        limit = recorder.rows + _MOST_EPOCHS_IN_A_PASS * (rows + 1) if rows is not None else None
        for _ in watch(source):
            if limit is not None and recorder.rows > limit:
                raise AssertionError(
                    f"One pass has over {_MOST_EPOCHS_IN_A_PASS} times the {rows:,} expected samples. "
                    "If the stream is already repeated, pass epoch_size."
                )


def _is_endless(source: Any) -> bool:
    if hasattr(source, "cardinality"):
        return int(source.cardinality()) == -1
    return hasattr(source, "last_row_consumed") and getattr(source, "num_epochs", 1) is None
