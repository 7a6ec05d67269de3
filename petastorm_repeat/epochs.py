"""Epochs and batches for any Python sequence, with NumPy alone."""

from petastorm_repeat._epochs.collation import collate, pad_and_collate
from petastorm_repeat._epochs.language_model import language_model_batches
from petastorm_repeat._epochs.training import (
    NonuniformTrainingEpochs,
    TrainingEpochs,
    nonuniform_inference_batches,
)
from petastorm_repeat._epochs.views import in_batches, sampled

__all__ = [
    "NonuniformTrainingEpochs",
    "TrainingEpochs",
    "collate",
    "in_batches",
    "language_model_batches",
    "nonuniform_inference_batches",
    "pad_and_collate",
    "sampled",
]
