"""Keeps the loader's state in Trainer's own trainer_state.json, so that a checkpoint has both or neither."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from petastorm_repeat._adapters.hugging_face.batches import TrainerLoader
from petastorm_repeat._adapters.torch.parquet_loader import ParquetLoader


class ParquetLoaderState(TrainerCallback, ExportableState):
    """Its name is the key in a checkpoint. Trainer may make it anew, so it finds the loader at each start."""

    _loader: ParquetLoader | None = None

    def state(self) -> dict[str, Any]:
        saved = None if self._loader is None else self._loader.state_dict()
        return {"args": {}, "attributes": {}, "loader": saved}

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        batches = others["train_dataloader"]
        self._loader = loader = batches.loader if isinstance(batches, TrainerLoader) else None
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {}).get("loader")
        if loader is None:
            return
        loader.reader.reset()  # Trainer would not skip what a state of the user's own leaves out.
        if not state.global_step or args.ignore_data_skip:
            return
        if saved is not None:
            loader.load_state_dict(saved)
        # Trainer works out where it stands from its count of steps alone.
        length, batches_in_step = len(loader), args.gradient_accumulation_steps
        epoch, steps = divmod(state.global_step, -(-length // batches_in_step))
        theirs, ours = (
            epoch * length + steps * batches_in_step,
            (loader.epoch + 1) * length - loader.batches_left,
        )
        if saved is None and steps:
            raise ValueError(
                f"The checkpoint of step {state.global_step} lies inside an epoch, and holds no state of "
                "this loader. Resume from the end of an epoch, or pass ignore_data_skip=True to begin it "
                "again."
            )
        if saved is not None and theirs != ours:
            raise ValueError(
                f"Trainer takes step {state.global_step} for batch {theirs} of the run, but the loader "
                f"stood at batch {ours}. The total batch size of a step has changed, or a callback has "
                "ended an epoch early. Keep that size, or pass ignore_data_skip=True to begin the epoch anew."
            )
