"""Users' own codecs and indexers, which a stored pickle may name once they are registered."""

from functools import partial
from typing import Any, TypeVar

from petastorm_repeat._schema.field import DataframeColumnCodec
from petastorm_repeat._schema.indexers import RowGroupIndexerBase
from petastorm_repeat._schema.pickle_names import BUILDERS, TYPES
from petastorm_repeat._schema.pickle_tree import Call, Name

_Class = TypeVar("_Class", bound=type)

STORED_NAMES: dict[type, Name] = {}
_BUILT_IN_NAMES = {*BUILDERS, *TYPES}


def register_codec(codec_class: _Class, stored_name: str | None = None) -> _Class:
    """Allow a codec of your own in stored schemas, in this process. It works as a decorator.

    Loading makes an instance without calling `__init__` and gives it the stored attributes, through
    `__setstate__` if there is one. They come from the dataset, so trust them no more than the dataset.
    They may be numbers, text, NumPy arrays and plain collections.

    Args:
        codec_class: A subclass of `DataframeColumnCodec`.
        stored_name: The dotted name in the file, if that is not the class's own module and name.

    Returns:
        The class, unchanged.

    Raises:
        ValueError: The class is no such subclass or is built in, or `stored_name` is not a dotted name of its
            own.
    """
    return _register(codec_class, DataframeColumnCodec, stored_name)


def register_indexer(indexer_class: _Class, stored_name: str | None = None) -> _Class:
    """Allow an indexer of your own in stored indexes, as `register_codec` does for a codec.

    Args:
        indexer_class: A subclass of `RowGroupIndexerBase`.
        stored_name: The dotted name in the file, if that is not the class's own module and name.

    Returns:
        The class, unchanged.

    Raises:
        ValueError: The class is no such subclass or is built in, or `stored_name` is not a dotted name of its
            own.
    """
    return _register(indexer_class, RowGroupIndexerBase, stored_name)


def _register(cls: _Class, base: type, stored_name: str | None) -> _Class:
    if not isinstance(cls, type) or not issubclass(cls, base):
        raise ValueError(f"Only a subclass of {base.__name__} can be registered here, but got {cls!r}.")
    if cls.__module__.startswith("petastorm_repeat."):
        raise ValueError(f"{cls.__name__} is built in, so it needs no registration.")
    name = Name(cls.__module__, cls.__qualname__)
    if stored_name is not None:
        name = Name(*stored_name.rpartition(".")[::2])
    if not name.module or not name.name or name in _BUILT_IN_NAMES:
        raise ValueError(
            f"stored_name must be a 'module.Class' that is not built in, but got {stored_name!r}."
        )
    BUILDERS[name] = partial(_instance, cls)
    STORED_NAMES[cls] = name
    return cls


def _instance(cls: type, call: Call) -> Any:
    if call.arguments or call.items:
        raise ValueError(f"it passes arguments to {cls.__name__}, of which only attributes are stored")
    instance: Any = object.__new__(cls)
    if call.state is None:
        return instance
    if hasattr(instance, "__setstate__"):
        instance.__setstate__(call.state)
        return instance
    for name, value in call.state.items():
        if name.startswith("__") or callable(getattr(cls, name, None)):
            raise ValueError(f"it replaces the method {name!r:.80} of {cls.__name__}")
        vars(instance)[name] = value
    return instance
