from petastorm_repeat._checks import whole_number

__all__ = ["ThreadPool"]


class ThreadPool:
    """Asks a Reader for `workers_count` threads.

    The other arguments are Petastorm's. They have no effect, because the reader alone fixes the order and
    bounds its read-ahead: pass `shuffle_rows` and `seed` to it.
    """

    pool_type = "thread"

    def __init__(
        self,
        workers_count: int,
        results_queue_size: int = 50,
        profiling_enabled: bool = False,
        shuffle_rows: bool = False,
        seed: int | None = None,
    ) -> None:
        self.workers_count = whole_number("workers_count", workers_count, minimum=1)
