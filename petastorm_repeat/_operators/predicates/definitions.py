"""The built-in predicates. `do_include` defines each for one row; faster paths must agree with it."""

from __future__ import annotations

import abc
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from petastorm_repeat._checks import whole_number
from petastorm_repeat._operators.predicates.conditions import Condition
from petastorm_repeat._operators.predicates.split_hash import split_hash, subset_bounds
from petastorm_repeat._operators.predicates.value_set import ValueSet
from petastorm_repeat._schema.sending import SendsFunctions

if TYPE_CHECKING:
    import pandas as pd

    from petastorm_repeat._schema.field import UnischemaField


_Row: TypeAlias = Mapping[str, Any]


class PredicateBase(SendsFunctions, abc.ABC):
    """Decides which rows a reader delivers. It sees decoded values, before any transform.

    The answer must depend on the row alone: a predicate is asked from several threads, in no fixed
    order, and may be asked about a row more than once.
    """

    @abc.abstractmethod
    def get_fields(self) -> set[str]:
        """The names of the columns that `do_include` needs. They need not be among the selected fields."""

    @abc.abstractmethod
    def do_include(self, values: Any) -> Any:
        """Decide whether to keep a row.

        Args:
            values: A dict of the row's values for `get_fields()`. A batch reader first offers a DataFrame of
                many rows, and asks row by row if the predicate cannot answer that way.

        Returns:
            Whether to keep the row; for a DataFrame, a boolean for each row.
        """


class in_set(PredicateBase):
    """Keeps the rows in which a column has one of some values.

    It compares as `filters` does with "in", so `in_set({9}, "month")` keeps the folder `month=09`.

    Args:
        inclusion_values: The values to keep. None stands for null.
        predicate_field: A column of single values, by its name or its field.

    Raises:
        TypeError: `inclusion_values` is one string, or not a collection of single values; or, while reading,
            the column holds lists.
        ValueError: `predicate_field` is neither a name nor a field; or, when the reader is made, a value is
            of a kind that the column cannot be compared with.
    """

    def __init__(self, inclusion_values: Iterable[Any], predicate_field: str | UnischemaField) -> None:
        self._values = _value_set(inclusion_values)
        self._field = _field_name(predicate_field)
        self._is_listed = Condition(self._field, "in", self._values, "in_set")

    def get_fields(self) -> set[str]:
        return {self._field}

    def do_include(self, values: _Row) -> bool:
        value = _cell(values, self._field)
        if isinstance(value, np.ndarray | list | dict):
            raise TypeError(
                f"in_set needs a column of single values, but {self._field!r} holds {value!r}. "
                "For lists, use in_intersection."
            )
        return self._is_listed.holds(value)


class in_intersection(PredicateBase):
    """Keeps the rows in which a list column holds at least one of some values. A null list holds none.

    Args:
        inclusion_values: The values to look for.
        _predicate_field: A column of lists or arrays, by its name or its field.

    Raises:
        TypeError: `inclusion_values` is not a collection of single values.
        ValueError: The field is neither a name nor a field; or, while reading, it holds single values.
    """

    def __init__(self, inclusion_values: Iterable[Any], _predicate_field: str | UnischemaField) -> None:
        self._values = _value_set(inclusion_values)
        self._field = _field_name(_predicate_field)
        self._is_listed = Condition(self._field, "in", self._values, "in_intersection")

    def get_fields(self) -> set[str]:
        return {self._field}

    def do_include(self, values: _Row) -> bool:
        cell = _cell(values, self._field)
        if cell is not None and not isinstance(cell, Iterable):
            raise ValueError(
                f"in_intersection needs a column of lists, but {self._field!r} holds {cell!r}. "
                "For single values, use in_set."
            )
        return cell is not None and self._holds_any(cell)

    def _holds_any(self, cell: Any) -> bool:
        if isinstance(cell, np.ndarray | list | tuple | set | frozenset):
            return any(map(self._holds_any, cell.ravel() if isinstance(cell, np.ndarray) else cell))
        return self._is_listed.holds(cell)


class in_lambda(PredicateBase):
    """Keeps the rows for which a function of some of their values is true.

    Args:
        predicate_fields: The columns whose values the function takes, in order.
        predicate_func: The function. In a batch reader the values are pandas Series if it can take them, and
            single values if not.
        state_arg: Unless None, it is passed to the function as one more argument.

    Raises:
        ValueError: `predicate_fields` is not a list or tuple of names, or `predicate_func` is no function.
    """

    def __init__(
        self,
        predicate_fields: Sequence[str | UnischemaField],
        predicate_func: Callable[..., Any],
        state_arg: object = None,
    ) -> None:
        if not isinstance(predicate_fields, list | tuple):
            raise ValueError(
                f"predicate_fields must be a list of names, such as ['id'], but got {predicate_fields!r}."
            )
        self._fields = [_field_name(name) for name in predicate_fields]
        self._function = _function("predicate_func", predicate_func)
        self._state = () if state_arg is None else (state_arg,)

    def get_fields(self) -> set[str]:
        return set(self._fields)

    def do_include(self, values: _Row | pd.DataFrame) -> bool | pd.Series:
        return self._function(*(values[name] for name in self._fields), *self._state)


class in_negate(PredicateBase):
    """Keeps exactly the rows that another predicate rejects.

    Args:
        predicate: The predicate to invert.

    Raises:
        ValueError: `predicate` does not derive from `PredicateBase`.
    """

    def __init__(self, predicate: PredicateBase) -> None:
        self._predicate = _predicate(predicate)

    def get_fields(self) -> set[str]:
        return set(self._predicate.get_fields())

    def do_include(self, values: _Row) -> bool:
        return not self._predicate.do_include(values)


class in_reduce(PredicateBase):
    """Keeps the rows for which several predicates' answers, combined, are true.

    Args:
        predicate_list: The predicates to ask.
        reduce_func: Takes the list of their answers, and gives one. With `all` or `any`, partitions and
            row groups that cannot match are skipped.

    Raises:
        ValueError: A predicate does not derive from `PredicateBase`, or `reduce_func` is no function.
    """

    def __init__(
        self, predicate_list: Iterable[PredicateBase], reduce_func: Callable[[list[Any]], Any]
    ) -> None:
        self._predicates = [_predicate(predicate) for predicate in predicate_list]
        self._function = _function("reduce_func", reduce_func)

    def get_fields(self) -> set[str]:
        return {name for predicate in self._predicates for name in predicate.get_fields()}

    def do_include(self, values: _Row) -> bool:
        return self._function([predicate.do_include(values) for predicate in self._predicates])


class in_pseudorandom_split(PredicateBase):
    """Keeps one subset of a split that is made by the hash of a column.

    The subsets are disjoint, equal values stay together, and a value falls where Petastorm puts it, in either
    reader and on any NumPy.

    Args:
        fraction_list: The approximate share of each subset. They are not normalised: if they add up to less
            than 1, the remaining rows are in no subset.
        subset_index: The subset to keep, from 0. A negative one counts from the end.
        predicate_field: The column to hash, by its name or its field.

    Raises:
        ValueError: A fraction is negative or no number, there is no subset `subset_index`, or fractions
            that add up to more than 1 leave no room for it.
    """

    def __init__(
        self, fraction_list: Sequence[float], subset_index: int, predicate_field: str | UnischemaField
    ) -> None:
        fractions = list(fraction_list)
        if not all(isinstance(part, numbers.Number) and float(part) >= 0 for part in fractions):
            raise ValueError(
                f"fraction_list must hold numbers from 0 to 1, such as [0.8, 0.2], but got {fraction_list!r}."
            )
        index = whole_number("subset_index", subset_index, minimum=-len(fractions))
        if index >= len(fractions):
            raise ValueError(
                f"subset_index must be below the number of fractions, {len(fractions)}, but got {index}. "
                "Subsets are numbered from 0."
            )
        share, before = float(fractions[index]), sum(map(float, fractions[:index]))
        if share > 1 or (share and before >= 1):
            raise ValueError(
                f"fraction_list must add up to 1 at most, but got {fraction_list!r}, which would give some "
                "subset no rows. Divide the numbers by their sum."
            )
        self._low, self._high = subset_bounds(fractions, index % len(fractions))
        self._field = _field_name(predicate_field)

    def get_fields(self) -> set[str]:
        return {self._field}

    def do_include(self, values: _Row) -> bool:
        return self._low <= split_hash(_cell(values, self._field)) < self._high


def behaves_as(predicate: Any, built_in: type[PredicateBase]) -> bool:
    """False for a subclass with a `do_include` of its own, which no shortcut may bypass."""
    return type(predicate).do_include is built_in.do_include


# What the shortcuts need. Not properties: they would collide with the attributes of users' subclasses.
# ruff: noqa: SLF001


def negated(predicate: in_negate) -> PredicateBase:
    return predicate._predicate


def reduction(predicate: in_reduce) -> tuple[Callable[..., Any], list[PredicateBase]]:
    return predicate._function, predicate._predicates


def tested_field(predicate: in_set | in_intersection | in_pseudorandom_split) -> str:
    return predicate._field


def hash_bounds(predicate: in_pseudorandom_split) -> tuple[float, float]:
    return predicate._low, predicate._high


def membership(predicate: in_set | in_intersection) -> Condition:
    return predicate._is_listed


def _value_set(values: Iterable[Any]) -> ValueSet:
    if isinstance(values, str | bytes) and len(values) > 1:
        raise TypeError(
            f"inclusion_values must be a collection of values, but got the single value {values!r:.80}. "
            "To look for it, put it in a list. To look for each of its characters, pass list() of it."
        )
    try:
        return ValueSet(values)
    except TypeError as error:
        raise TypeError(
            f"inclusion_values must be a collection of single values, such as [1, 2], but got {values!r}."
        ) from error


def _cell(values: Any, name: str) -> Any:
    if hasattr(values, "iloc") and values.ndim == 2:
        raise TypeError("A built-in predicate's do_include takes one row's values, but got a DataFrame.")
    if name not in values:
        raise ValueError(f"The predicate needs the field {name!r}, but got only {sorted(values.keys())}.")
    return values[name]


def _field_name(field: Any) -> str:
    name = getattr(field, "name", field)
    if not isinstance(name, str):
        raise ValueError(f"A predicate's field must be a column name, such as 'id', but got {field!r}.")
    return name


def _predicate(predicate: Any) -> PredicateBase:
    if not isinstance(predicate, PredicateBase):
        raise ValueError(f"A predicate must derive from PredicateBase, but got {predicate!r}. Try in_lambda.")
    return predicate


def _function(name: str, function: Any) -> Callable[..., Any]:
    if not callable(function):
        raise ValueError(f"{name} must be a function, but got {function!r}.")
    return function
