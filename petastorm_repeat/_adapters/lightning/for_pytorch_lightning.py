"""The entry point that `pytorch_lightning` loads into every Trainer."""

from pytorch_lightning import Callback

from petastorm_repeat._adapters.lightning.hooks import Hooks


class ExactEpochs(Hooks, Callback):
    pass
