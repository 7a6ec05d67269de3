"""The entry point that `lightning.pytorch` loads into every Trainer."""

from lightning.pytorch import Callback

from petastorm_repeat._adapters.lightning.hooks import Hooks


class ExactEpochs(Hooks, Callback):
    pass
