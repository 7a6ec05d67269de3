"""What a reader asks of a cache."""

import abc
from collections.abc import Callable
from typing import Any


class CacheBase(abc.ABC):
    """Keeps row groups as they were read, before any predicate, transform or shuffle.

    Pass a subclass of your own as `Reader(..., cache=...)`. A reader calls `get` from several threads. Its
    keys are strings that change with the file and the columns, and its values are `pyarrow.Table`s, which it
    never modifies.
    """

    @abc.abstractmethod
    def get(self, key: str, fill_cache_func: Callable[[], Any]) -> Any:
        """Give the value that is kept under a key, or else make it.

        Args:
            key: What identifies the value.
            fill_cache_func: Makes the value if it is not there. The result may then be kept.

        Returns:
            The kept value, or the function's result.
        """


class NullCache(CacheBase):
    """Keeps nothing."""

    def get(self, key: str, fill_cache_func: Callable[[], Any]) -> Any:
        return fill_cache_func()
