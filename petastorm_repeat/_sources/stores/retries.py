"""Requests to a store: repeated after a passing fault, and made several at a time."""

from __future__ import annotations

import random
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from itertools import chain
from typing import Any, TypeVar

from petastorm_repeat.errors import DataReadError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # the longest wait before each retry, in seconds

_CHECK_SECONDS = 0.1
_TRIAL_ITEMS = 5
_RUN_ITEMS = 100
_LONG_WAIT = 0.001

_PATH_FAULTS = (FileNotFoundError, NotADirectoryError, IsADirectoryError, DataReadError)
_PROGRAM_FAULTS = (ValueError, TypeError, LookupError, AttributeError, ImportError, NotImplementedError)
_REFUSED_STATUSES = (400, 401, 403, 404, 416)
# pyarrow's clients and gcsfs raise a bare OSError, and only its text tells a refusal from a fault.
_REFUSAL = re.compile(
    r"AWS Error (ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|NO_SUCH_|RESOURCE_NOT_FOUND)"
    r"|HTTP status (301|400|401|403|404|416)"
    r"|^Forbidden: |google::cloud::Status\((PERMISSION_DENIED|UNAUTHENTICATED)"
    r"|Azure Error: \[(Auth|NoAuth|InvalidAuth)"
    r"|^\[Errno 22\] Bad Request"  # s3fs, when keys have expired
)
_jitter = random.SystemRandom()  # leaves the user's seeded generator alone
_check_running: ContextVar[Callable[[], None]] = ContextVar("check_running", default=lambda: None)


class Abandoned(RuntimeError):
    """A request was not made, because nobody waits for its result any more."""


def while_running(check_running: Callable[[], None], work: Callable[..., _Result], *args: Any) -> _Result:
    """Call `work`, which starts no more requests once `check_running` raises a RuntimeError."""
    token = _check_running.set(check_running)
    try:
        return work(*args)
    finally:
        _check_running.reset(token)


def with_retries(request: Callable[[], _Result], tries_per_pause: int = 1) -> _Result:
    """The request's result. After a lasting fault, or too many passing ones, the last error."""
    _wait(0)
    for pause in sorted(PAUSES * tries_per_pause):
        try:
            return request()
        except Exception as error:
            if isinstance(error, (*_PATH_FAULTS, *_PROGRAM_FAULTS, MemoryError, Abandoned)):
                raise
            if is_refusal(error):
                if isinstance(error, OSError):
                    raise
                raise PermissionError(str(error)) from error
        _wait(pause * _jitter.uniform(0.5, 1))
    return request()


def _wait(seconds: float) -> None:
    while True:
        try:
            _check_running.get()()
        except RuntimeError as error:
            raise Abandoned(str(error)) from None
        if seconds <= 0:
            return
        time.sleep(min(seconds, _CHECK_SECONDS))
        seconds -= _CHECK_SECONDS


def is_refusal(error: Exception) -> bool:
    """Whether the store understood the request and said no."""
    # Where gcsfs, Azure's library, aiohttp, and requests or httpx keep the HTTP status.
    statuses = [getattr(error, name, None) for name in ("code", "status_code", "status")]
    statuses.append(getattr(getattr(error, "response", None), "status_code", None))
    return (
        isinstance(error, PermissionError)
        or any(status in _REFUSED_STATUSES for status in statuses)
        or _REFUSAL.search(str(error)) is not None
    )


def refuses_keys(error: Exception) -> bool:
    """Whether other credentials might be accepted. A HEAD request's answer gives no reason."""
    is_missing = isinstance(error, _PATH_FAULTS) or re.search("NO_SUCH_|NOT_FOUND", str(error))
    return not is_missing and is_refusal(error)


def in_parallel(work: Callable[[_Item], _Result], items: Sequence[_Item], threads: int) -> list[_Result]:
    """Results in order. The first error cancels what has not started; no thread outlives the call."""
    if threads < 2 or len(items) < 2:
        return [work(item) for item in items]
    check_caller, is_over = _check_running.get(), False

    def check_running() -> None:
        check_caller()
        if is_over:
            raise RuntimeError("Another request has failed, or the caller was interrupted.")

    pool = ThreadPoolExecutor(min(threads, len(items)), thread_name_prefix="petastorm-repeat-store")
    try:
        return list(pool.map(lambda item: while_running(check_running, work, item), items))
    finally:
        is_over = True
        pool.shutdown(cancel_futures=True)


def in_parallel_if_waiting(
    work: Callable[[_Item], _Result], items: Sequence[_Item], threads: int
) -> list[_Result]:
    """Times the first items, since many threads slow a local disk down but speed a network mount up."""
    results, waits = [], 0
    for item in items[:_TRIAL_ITEMS]:
        wall, busy = time.perf_counter(), time.thread_time()
        results.append(work(item))
        waits += (time.perf_counter() - wall) - (time.thread_time() - busy) > _LONG_WAIT
    rest = items[_TRIAL_ITEMS:]
    if 2 * waits > _TRIAL_ITEMS:
        return results + in_parallel(work, rest, threads)
    # About half of the work holds the GIL, so a second thread helps and a third does not.
    runs = [rest[first : first + _RUN_ITEMS] for first in range(0, len(rest), _RUN_ITEMS)]
    return results + list(chain(*in_parallel(lambda run: list(map(work, run)), runs, min(threads, 2))))
