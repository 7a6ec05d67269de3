"""Our entry in a Lightning checkpoint, and the mending of Lightning's own counts.

The entry has a `version`, whether its epoch `is_over`, and under `loaders` one item for each of the training
loaders: None for one that holds none of ours, and otherwise what `Input.place` gives.
"""

from __future__ import annotations

import copy
from typing import Any

VERSION = 1


def take_for_resuming(checkpoint: dict[str, Any], ours: dict[str, Any] | None) -> dict[str, Any]:
    """Our entry, and the states that Lightning saved of all loaders, which it does not always load."""
    loop = checkpoint["loops"].get("fit_loop", {})
    if ours is not None:
        if ours.get("version") != VERSION:
            raise ValueError(
                f"This release reads version {VERSION} of its entry in a Lightning checkpoint, but got "
                f"{ours.get('version')!r:.50}. Upgrade petastorm_repeat."
            )
        _mend_counts(loop["epoch_progress"], loop["epoch_loop.batch_progress"], ours)
    states = loop.get("state_dict", {}).get("combined_loader", [])
    return {"ours": ours, "states": copy.deepcopy(states)}


def _mend_counts(epochs: dict[str, Any], batches: dict[str, Any], ours: dict[str, Any]) -> None:
    """Makes Lightning's counts say either that an epoch has more batches to come, or that the next begins."""
    has_closed_epoch = epochs["current"]["processed"] == epochs["current"]["started"] > 0
    is_inside_last_step = batches["current"]["processed"] > batches["current"]["completed"]
    batches["is_last_batch"] = ours["is_over"]  # Lightning sets it before that batch is trained on.
    if has_closed_epoch and not ours["is_over"]:
        # It was stopped inside the epoch, as by max_time. Lightning would leave out the rest.
        for count in epochs.values():
            count["processed"] = count["completed"] = count["started"] - 1
    elif ours["is_over"] and (has_closed_epoch or (is_inside_last_step and not ours["has_length"])):
        # With max_steps or no length, Lightning would count the next epoch's batches on from these.
        for count in epochs.values():
            count["processed"] = count["completed"] = count["started"]
        batches["total"]["completed"] = batches["total"]["processed"]
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
