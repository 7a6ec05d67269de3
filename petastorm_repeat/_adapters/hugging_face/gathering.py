"""accelerate's gather needs equal shapes, but the ranks' last batches may differ by a row."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import gather, pad_across_processes, recursively_apply


def gather_uneven(data: Any) -> Any:
    """Each tensor of all ranks, end to end."""
    return recursively_apply(_gather_tensor, data, error_on_other_type=True)


@contextlib.contextmanager
def gathering_with(accelerator: Any, function: Callable[[Any], Any]) -> Iterator[None]:
    """`gather_for_metrics` calls `gather`, so it follows."""
    before = vars(accelerator).get("gather")
    accelerator.gather = function
    try:
        yield
    finally:
        vars(accelerator).pop("gather", None)
        if before is not None:
            accelerator.gather = before


def _gather_tensor(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim == 0:
        return gather(tensor)
    lengths = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
    if not any(lengths):
        return tensor
    parts = gather(pad_across_processes(tensor)).chunk(len(lengths))
    return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])
