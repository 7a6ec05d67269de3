from typing import Any

from petastorm_repeat._checks import whole_number

__all__ = ["ProcessPool"]


class ProcessPool:
    """Asks a Reader to run predicates and transforms in up to `workers_count` processes.

    The other arguments tuned Petastorm's ZeroMQ transport, and have no effect.
    """

    pool_type = "process"

    def __init__(self, workers_count: int, serializer: Any = None, zmq_copy_buffers: bool = True) -> None:
        self.workers_count = whole_number("workers_count", workers_count, minimum=1)
