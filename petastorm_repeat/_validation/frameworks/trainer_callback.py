"""Records what Hugging Face's Trainer calls the model with, and checks each epoch."""

from __future__ import annotations

import inspect
from typing import Any

import transformers
from transformers.trainer_utils import has_length

from petastorm_repeat._validation.frameworks.check import Check
from petastorm_repeat._validation.frameworks.steps import Steps

# Not the class's name: Trainer would then make the callback anew, without its validator.
_STATE_NAME = "petastorm_repeat.validator"


class EpochCheck(transformers.TrainerCallback):
    """Callbacks are not given the batch, so a hook on the model takes it."""

    def __init__(self, steps: Steps, check: Check, fields: set[str]):
        self._steps, self._check, self._fields = steps, check, fields
        self._hook: Any = None
        self._inputs: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.n_gpu > 1:
            raise ValueError(
                f"The validator needs one process for each GPU, but this one has {args.n_gpu}. Use torchrun."
            )
        # A callback after this one may have asked for a checkpoint at a step for which nothing was left.
        left = state.stateful_callbacks.get(_STATE_NAME, {})
        is_current = left.get("step") == state.global_step
        loader = getattr(kwargs["train_dataloader"], "loader", None)  # Our own Trainer's has one.
        self._steps.begin(left["state"] if is_current else None, resumed=state.global_step > 0, loader=loader)
        self._check.begin()
        self._has_length = has_length(kwargs["train_dataloader"])
        self._hook_into(kwargs["model"])

    def _hook_into(self, model: Any) -> None:
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        unwanted = set() if takes_any else self._fields - set(parameters)

        def take(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if module is model and module.training and self._inputs is None:  # A step may call it twice.
                self._inputs = (*args, kwargs) if args else kwargs
            return args, {name: value for name, value in kwargs.items() if name not in unwanted}

        if self._hook is not None:  # Training ended in an error.
            self._hook.remove()
        self._hook = model.register_forward_pre_hook(take, with_kwargs=True)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._inputs = None

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        inputs, self._inputs = self._inputs, None
        try:
            is_padding = getattr(state, "is_padding", False)  # Our own Trainer sets that.
            self._steps.add(None if is_padding else self._steps.read({} if inputs is None else inputs))
        except ValueError as error:
            raise ValueError(
                f"{error} The elements here are the model's arguments. Trainer removes those that `forward` "
                "does not name, unless you pass remove_unused_columns=False."
            ) from error

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_substep_end(args, state, control)
        # A checkpoint of this step resumes without the end of its epoch being announced.
        if self._has_length and state.epoch % 1 == 0:
            self._steps.end_epoch()
        if control.should_save or control.should_evaluate:  # The best evaluation may be saved.
            self._leave_state(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._steps.end_epoch(was_stopped=control.should_training_stop or control.should_epoch_stop)
        if control.should_save or control.should_evaluate:
            self._leave_state(state)
        if self._check.after_epoch():
            control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._hook.remove()
        self._check.after_training()

    def _leave_state(self, state: Any) -> None:
        state.stateful_callbacks[_STATE_NAME] = {"step": state.global_step, "state": self._steps.state()}
