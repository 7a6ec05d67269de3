"""Endless series of shuffled epochs, and batches of like size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from petastorm_repeat._checks import optional_whole_number, whole_number
from petastorm_repeat._epochs.views import Batches, Sample, Sampled, Samples, sample_count
from petastorm_repeat._order.maps.bucketing import bucketed_order
from petastorm_repeat._order.randomness import Purpose, draw_seed, permutation

Epoch = Sequence[Sequence[Any]]


class TrainingEpochs(Iterator[Epoch]):
    """An endless iterator of epochs, each a lazy view of `len(samples) // batch_size` full batches.

    Every epoch is shuffled anew and repeats no sample; the few left over differ between epochs.

    Args:
        samples: Anything with a length that takes an integer index, other than a mapping.
        batch_size: The number of samples in a batch.
        seed: With an epoch's number, it fixes the order. It is drawn if None, and kept as `.seed`.

    Raises:
        TypeError: `samples` has no length or takes no index.
        ValueError: `batch_size` is not a positive integer, or the samples do not fill one batch.
    """

    def __init__(self, samples: Samples[Any], batch_size: int, seed: int | None = None) -> None:
        self._samples, self._count = samples, sample_count(samples)
        self._batch_size = whole_number("batch_size", batch_size, minimum=1)
        if self._count < self._batch_size:
            raise ValueError(
                f"Training needs one full batch at least, but got {self._count} samples and "
                f"batch_size={batch_size}. Lower batch_size, or use in_batches, which keeps a short batch."
            )
        self.seed = draw_seed() if seed is None else whole_number("seed", seed)
        self._next_epoch = 0

    def epoch(self, number: int) -> Epoch:
        """Give one epoch, without moving the iterator.

        Args:
            number: The epoch's number, from 0.

        Raises:
            ValueError: `number` is not an integer of at least 0.
        """
        order = self._order(whole_number("The epoch's number", number, minimum=0))
        return Batches(Sampled(self._samples, order), self._batch_size)

    def __next__(self) -> Epoch:
        self._next_epoch += 1
        return self.epoch(self._next_epoch - 1)

    def _order(self, number: int) -> np.ndarray:
        kept = self._count - self._count % self._batch_size
        return permutation(self._count, Purpose.ELEMENTS, self.seed, number)[:kept]


class NonuniformTrainingEpochs(TrainingEpochs):
    """Like `TrainingEpochs`, with samples of like size in each batch.

    The shuffled samples are sorted some batches at a time, and the batches shuffled. The first batch holds
    the epoch's largest sample, so running out of memory shows at once.

    Args:
        samples: As for `TrainingEpochs`. Each is read once here, to take its size.
        batch_size: The number of samples in a batch.
        size: Gives a sample's size as a number, as `len` does.
        seed: As for `TrainingEpochs`.
        batches_per_sort: How many batches are sorted together. With too few, padding wastes more; with too
            many, the same samples meet in every epoch. The default is a quarter of an epoch, but from 16 to
            100.

    Raises:
        TypeError: `samples` has no length or takes no index.
        ValueError: `size` does not give numbers, a count is not a positive integer, or the samples do not
            fill one batch.
    """

    def __init__(
        self,
        samples: Samples[Sample],
        batch_size: int,
        size: Callable[[Sample], float],
        seed: int | None = None,
        batches_per_sort: int | None = None,
    ) -> None:
        super().__init__(samples, batch_size, seed)
        default = min(max(self._count // self._batch_size // 4, 16), 100)
        self._batches_per_sort = (
            optional_whole_number("batches_per_sort", batches_per_sort, minimum=1) or default
        )
        self._sizes = _sizes(samples, size)

    def _order(self, number: int) -> np.ndarray:
        order = super()._order(number)
        key = (self.seed, number)
        return order[bucketed_order(self._sizes[order], self._batch_size, self._batches_per_sort, 0, key)]


def nonuniform_inference_batches(
    samples: Samples[Sample], batch_size: int, size: Callable[[Sample], float]
) -> Sequence[Sequence[Sample]]:
    """Put every sample into one batch or another, from the largest down. Equal sizes keep their order.

    Args:
        samples: Anything with a length that takes an integer index. Each is read once here, to take its size.
        batch_size: The number of samples in a batch.
        size: Gives a sample's size as a number, as `len` does.

    Returns:
        A lazy sequence of batches, with the short one last.

    Raises:
        TypeError: `samples` has no length or takes no index.
        ValueError: `size` does not give numbers, or `batch_size` is not a positive integer.
    """
    batch_size = whole_number("batch_size", batch_size, minimum=1)
    return Batches(Sampled(samples, np.argsort(-_sizes(samples, size), kind="stable")), batch_size)


def _sizes(samples: Any, size: Callable[[Any], float]) -> np.ndarray:
    if not callable(size):
        raise ValueError(f"size must be a function of a sample, such as len, but got {size!r}.")
    sizes = np.array([size(samples[index]) for index in range(sample_count(samples))])
    if sizes.ndim != 1 or sizes.dtype.kind not in "iufb" or np.isnan(sizes).any():
        raise ValueError(f"size must give one number for each sample, as len does, but gave {sizes[:3]!r}.")
    return sizes.astype(np.float64)
