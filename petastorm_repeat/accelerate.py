"""The loader of `make_parquet_loader` in a loop that uses Hugging Face's accelerate."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import send_to_device

from petastorm_repeat.pytorch import ParquetLoader

__all__ = ["PreparedLoader", "prepare_loader"]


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
        self.remainder = 0  # Padding is flagged, so gather_for_metrics must cut nothing off.
        try:
            for number, batch in enumerate(self.loader, 1):
                self.end_of_dataloader = number == last
                device = accelerator.device if accelerator.device_placement else None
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


def prepare_loader(accelerator: Accelerator, loader: ParquetLoader) -> PreparedLoader:
    """Use this in place of `accelerator.prepare`, which passes over any loader but PyTorch's own.

    Batches come on the accelerator's device, `accumulate` steps on an epoch's last batch, and `save_state`
    and `load_state` keep the loader's place. Do not call `skip_first_batches`.

    Args:
        accelerator: The accelerator of the training loop.
        loader: What `make_parquet_loader` returned. It has divided the rows among the ranks already.

    Raises:
        TypeError: `loader` is another kind of loader.
    """
    if not isinstance(loader, ParquetLoader):
        raise TypeError(
            f"prepare_loader needs a loader from make_parquet_loader, but got {loader!r}. Give PyTorch's own "
            "loaders to accelerator.prepare."
        )
    accelerator.register_for_checkpointing(loader)
    return PreparedLoader(accelerator, loader)
