"""The loader of `make_parquet_loader` in a loop that uses Hugging Face's accelerate."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import send_to_device

from petastorm_repeat._adapters.hugging_face.gathering import gather_uneven, gathering_with
from petastorm_repeat._adapters.torch.ranks import check_replicas
from petastorm_repeat.pytorch import ParquetLoader

__all__ = ["PreparedLoader", "prepare_loader"]

_DEEPSPEED_BATCH_SIZE = "train_micro_batch_size_per_gpu"


class PreparedLoader(DataLoaderStateMixin):
    """What `prepare_loader` returns.

    Args:
        accelerator: The accelerator of the training loop.
        loader: The loader whose batches it gives.

    Attributes:
        loader: That loader.
    """

    def __init__(self, accelerator: Accelerator, loader: ParquetLoader):
        self.loader, self._accelerator, self.gradient_state = loader, accelerator, accelerator.gradient_state

    def __len__(self) -> int:
        """The number of this rank's batches in a whole epoch."""
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        accelerator, last = self._accelerator, self.loader.batches_left
        self.begin()
        self.remainder = 0  # No row comes twice, so gather_for_metrics must cut nothing off.
        try:
            for number, batch in enumerate(self.loader, 1):
                self.end_of_dataloader = number == last
                device = accelerator.device if accelerator.device_placement else None
                may_be_uneven = number >= last - 1 and accelerator.num_processes > 1
                with (
                    gathering_with(accelerator, gather_uneven) if may_be_uneven else contextlib.nullcontext()
                ):
                    yield batch if device is None else send_to_device(batch, device, accelerator.non_blocking)
        finally:
            self.end()

    @property
    def epoch(self) -> int:
        """The epoch of the next loop. After `accelerator.load_state`, that is the epoch to resume."""
        return self.loader.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. A loaded state of that same epoch is kept.

        Args:
            epoch: The epoch's number, from 0.
        """
        self.loader.set_epoch(epoch)


class _Checkpointed:
    """accelerate saves its count of accumulated batches by rank, so a new rank would fall out of step."""

    def __init__(self, accelerator: Accelerator, loader: ParquetLoader):
        self._accelerator, self._loader = accelerator, loader

    def state_dict(self) -> dict[str, Any]:
        return {**self._loader.state_dict(), "accelerator_step": self._accelerator.step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        loader = self._loader
        loader.load_state_dict(state)
        done = -loader.batches_left % len(loader)
        self._accelerator.step = state.get("accelerator_step", done)


def prepare_loader(accelerator: Accelerator, loader: ParquetLoader) -> PreparedLoader:
    """Use this in place of `accelerator.prepare`, and before it if DeepSpeed's batch size is "auto".

    Batches come on the accelerator's device, `accumulate` steps on an epoch's last batch, and `save_state`
    and `load_state` keep the loader's place. `gather` and `gather_for_metrics` take the last batches, which
    may differ in size between the ranks. Do not call `skip_first_batches`.

    Args:
        accelerator: The accelerator of the training loop.
        loader: What `make_parquet_loader` returned. It has divided the rows among the ranks already.

    Raises:
        TypeError: `loader` is another kind of loader.
        ValueError: It divides the rows among ranks that share one copy of the model.
    """
    if not isinstance(loader, ParquetLoader):
        raise TypeError(
            f"prepare_loader needs a loader from make_parquet_loader, but got {loader!r}. Give PyTorch's own "
            "loaders to accelerator.prepare."
        )
    if loader.options.place is None and (parallelism := accelerator.parallelism_config) is not None:
        check_replicas("The accelerator", parallelism.data_parallel_size, loader.num_ranks)
    # accelerate would look for this in a loader of PyTorch's.
    if (plugin := accelerator.state.deepspeed_plugin) is not None and plugin.is_auto(_DEEPSPEED_BATCH_SIZE):
        plugin.deepspeed_config[_DEEPSPEED_BATCH_SIZE] = loader.batch_size
    accelerator.register_for_checkpointing(_Checkpointed(accelerator, loader))
    return PreparedLoader(accelerator, loader)
