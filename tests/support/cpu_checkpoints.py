import torch


def allow_resuming_on_several_cpus():
    """Older versions of Trainer load their optimizer to "cpu:0", which torch does not know."""
    torch.serialization.register_package(1, lambda _: None, lambda data, to: data if to == "cpu:0" else None)
