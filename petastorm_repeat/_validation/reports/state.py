"""A validator's state: its passes as a saved report with no expected keys, in a dict that JSON can hold."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from petastorm_repeat._checks import whole_number
from petastorm_repeat._validation import keys
from petastorm_repeat._validation.log import Log, WorkerLog
from petastorm_repeat._validation.recording.recorder import History
from petastorm_repeat._validation.reports import saved

_FORMAT, _VERSION = "petastorm_repeat.validator_state", 1


def as_state(history: History, key_names: tuple[str, ...], keep: str) -> dict[str, Any]:
    schema = keys.shown_schema([one.keys.typed() for one in (*history.watched, *history.by_hand)])
    log = Log(
        key_names,
        schema,
        None,
        (WorkerLog(history.watched, bad_keys=history.bad_keys), WorkerLog(history.by_hand)),
        keep=keep,
    )
    stream = io.BytesIO()
    saved.write_log(log, stream)
    passes = base64.b64encode(stream.getvalue()).decode()
    counts = {"padding": history.padding, "position": history.position}
    return {"format": _FORMAT, "version": _VERSION, **counts, "passes": passes}


def from_state(state: Any, key_names: tuple[str, ...], keep: str) -> History:
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise ValueError(f"Pass what a validator's state_dict() returned, but got {state!r:.100}.")
    if state.get("version") != _VERSION:
        raise ValueError(
            f"The validator's state has format version {state.get('version')!r}, but this release reads "
            f"version {_VERSION}. Upgrade petastorm_repeat."
        )
    log = saved.open_log("The validator's state", base64.b64decode(state.get("passes", "")))
    if (log.key_names, log.keep) != (key_names, keep):
        raise ValueError(
            f"The state is of a validator with the key fields {list(log.key_names)} and keep={log.keep!r}, "
            f"but this one has {list(key_names)} and keep={keep!r}. Make the validator as it was made then."
        )
    # Joining reads the keys, so that damage is found now.
    watched, by_hand = (
        tuple(replace(one, keys=one.keys.joined([one.keys])) for one in worker.passes)
        for worker in log.workers
    )
    padding, position = (whole_number(name, state.get(name), minimum=0) for name in ("padding", "position"))
    return History(watched, by_hand, padding, position, log.workers[0].bad_keys)
