"""The JSON file that ResumeEpoch keeps beside a Keras backup: one for each worker, or one for virtual shards.

It holds `format`, `version`, the `steps` per epoch, the `reader_state` at epoch 0, and `marks`. A mark is
added as each epoch starts, and after each execution that made fewer updates than it had steps. Version 2 adds
`steps_per_execution`, the number of `workers`, the dataset's `length` and `sharing`.

`sharing` is null unless the steps follow the order of virtual shards. Its `step_rows` are the rows of a step
over all workers. `full_steps` tells how many of an iterator's first steps take that many, or null for all.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

FORMAT = "petastorm_repeat.keras_journal"
VERSION = 2
_ENTRY = ("updates", "epoch", "step", "first_epoch", "delivered")


class Entry(NamedTuple):
    """Keras's own counts at one moment."""

    updates: int  # of the optimizer
    epoch: int
    step: int  # steps done in that epoch
    first_epoch: int  # in which the iterator was made
    delivered: int  # batches taken from the iterator

    def after(self, steps: int) -> Entry:
        return self._replace(
            updates=self.updates + steps, step=self.step + steps, delivered=self.delivered + steps
        )


class Sharing(NamedTuple):
    """How steps fall on the order of virtual shards."""

    step_rows: int  # over all workers
    full_steps: int | None  # An iterator's first steps, which take that many rows each. None means all.


class Run(NamedTuple):
    """What gives the counts their meaning."""

    steps: int | None  # per epoch
    steps_per_execution: int = 1
    workers: int | None = None  # Version 1 does not tell.
    sharing: Sharing | None = None
    length: int | None = None  # of the dataset

    def has_used_up_dataset(self, place: Entry) -> bool:
        """Whether an epoch is one whole iteration, and that place is its end."""
        return self.length is not None and place.step >= self.length == self.steps


def write_journal(run: Run, reader_state: dict[str, Any], entries: Sequence[Entry]) -> str:
    sharing = run.sharing and {"step_rows": run.sharing.step_rows, "full_steps": run.sharing.full_steps}
    return json.dumps(
        {
            "format": FORMAT,
            "version": VERSION,
            "steps": run.steps,
            "steps_per_execution": run.steps_per_execution,
            "workers": run.workers,
            "sharing": sharing,
            "length": run.length,
            "reader_state": reader_state,
            "marks": [[getattr(entry, name) for name in _ENTRY] for entry in entries],
        }
    )


def read_journal(text: bytes, path: str) -> tuple[Run, dict[str, Any], list[Entry]]:
    try:
        saved = json.loads(text)
        if saved["format"] != FORMAT or saved["version"] not in (1, VERSION):
            raise ValueError(f"it is {saved['format']!r}, version {saved['version']!r}")
        entries = [Entry(**dict(zip(_ENTRY, values, strict=True))) for values in saved["marks"]]
        if not entries or not all(type(value) is int and value >= 0 for entry in entries for value in entry):
            raise ValueError("its marks are not whole numbers")
        return _read_run(saved), saved["reader_state"], entries
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} must be a journal of version 1 or {VERSION}, but it cannot be read ({error!r:.200}). "
            "Upgrade petastorm_repeat, or delete the backup directory to start again."
        ) from None


def _read_run(saved: dict[str, Any]) -> Run:
    if saved["version"] == 1:
        return Run(saved["steps"])
    sharing = saved["sharing"]
    sharing = None if sharing is None else Sharing(int(sharing["step_rows"]), sharing["full_steps"])
    return Run(saved["steps"], saved["steps_per_execution"], saved["workers"], sharing, saved["length"])
