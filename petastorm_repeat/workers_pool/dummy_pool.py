from typing import Any

__all__ = ["DummyPool"]


class DummyPool:
    """Asks a Reader to do all its work in the calling thread. `workers` has no effect."""

    pool_type = "dummy"
    workers_count = 1

    def __init__(self, workers: Any = None) -> None:
        pass
