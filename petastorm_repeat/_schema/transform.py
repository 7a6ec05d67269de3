"""A user's transform, and the schema of its result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, get_args

from petastorm_repeat._checks import warn_caller
from petastorm_repeat._schema.field import ScalarType, Shape
from petastorm_repeat._schema.sending import SendsFunctions
from petastorm_repeat._schema.unischema import Unischema, UnischemaField, is_field

BatchFormat = Literal["pandas", "arrow", "numpy"]


def edit_field(
    name: str, numpy_dtype: ScalarType, shape: Shape, nullable: bool = False
) -> tuple[str, ScalarType, Shape, bool]:
    """Make one entry of `TransformSpec.edit_fields`.

    Args:
        name: The field that the transform adds or changes.
        numpy_dtype: The type of its values, as for `UnischemaField`.
        shape: The shape of one value, with None for a size that varies.
        nullable: Whether a value may be None.

    Returns:
        The four arguments, as a tuple.
    """
    return name, numpy_dtype, shape, nullable


class TransformSpec(SendsFunctions):
    """A function that a reader applies in its workers, and how it changes the schema.

    Args:
        func: Takes and returns a dict for each row. With `make_batch_reader` or a `batch_format`, it takes
            and returns a batch of many rows. None only removes or selects fields.
        edit_fields: `(name, numpy_dtype, shape, nullable)` for each field that `func` adds or changes.
        removed_fields: Names that `func` still sees, but the reader does not deliver.
        selected_fields: The only names to deliver, in this order. Not together with `removed_fields`.
        with_rng: Calls `func(values, rng)` with a NumPy `Generator`. A row's depends on the seed, the epoch
            and the row alone. A batch's depends on the seed, the epoch and its first row.
        batch_format: What a batch is: a "pandas" DataFrame, an "arrow" Table, or for "numpy" a dict of arrays
            like those of the reader's batches. The last two are faster, and need every change of a type or a
            shape to be declared in `edit_fields`. None is "pandas" for `make_batch_reader`, and otherwise
            one row at a time.

    Raises:
        ValueError: `func` is no function, `batch_format` is unknown, or both `removed_fields` and
            `selected_fields` are given.
    """

    with_rng, batch_format = False, None  # for pickles of release 0.1.0

    def __init__(
        self,
        func: Callable[[Any], Any] | None = None,
        edit_fields: Iterable[UnischemaField | Sequence[object]] | None = None,
        removed_fields: Iterable[str] | None = None,
        selected_fields: Iterable[str] | None = None,
        *,
        with_rng: bool = False,
        batch_format: BatchFormat | None = None,
    ):
        if func is not None and not callable(func):
            raise ValueError(f"func must be a function or None, but got {func!r}.")
        if removed_fields is not None and selected_fields is not None:
            raise ValueError("Give removed_fields or selected_fields, but not both.")
        if with_rng and func is None:
            raise ValueError("with_rng=True needs a function to give the generator to, but func is None.")
        if batch_format not in (None, *get_args(BatchFormat)):
            raise ValueError(
                f"batch_format must be one of {get_args(BatchFormat)}, but got {batch_format!r}."
            )
        self.func, self.with_rng, self.batch_format = func, bool(with_rng), batch_format
        self.edit_fields = [] if edit_fields is None else list(edit_fields)
        self.removed_fields = [] if removed_fields is None else _names(removed_fields)
        self.selected_fields = None if selected_fields is None else _names(selected_fields)


def transform_schema(schema: Unischema, transform_spec: TransformSpec) -> Unischema:
    """Work out the schema of a transform's result. A name that the schema lacks gives a warning.

    Args:
        schema: The schema before the transform.
        transform_spec: The transform. Its function is not called.

    Returns:
        A schema of the untouched fields and then the edited ones, or of `selected_fields` in their order.

    Raises:
        ValueError: An entry of `edit_fields` does not describe a field, or two have one name.
    """
    edited = [_edited_field(entry) for entry in transform_spec.edit_fields]
    _warn_of_unknown("removed_fields", transform_spec.removed_fields, schema.fields)
    gone = {*transform_spec.removed_fields, *(field.name for field in edited)}
    fields = [field for field in schema.fields.values() if field.name not in gone] + edited
    if transform_spec.selected_fields is not None:
        by_name = {field.name: field for field in fields}
        _warn_of_unknown("selected_fields", transform_spec.selected_fields, by_name)
        fields = [by_name[name] for name in dict.fromkeys(transform_spec.selected_fields) if name in by_name]
    return Unischema(f"{schema._name}_transformed", fields)


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _edited_field(entry: Any) -> UnischemaField:
    if is_field(entry):
        return UnischemaField(entry.name, entry.numpy_dtype, entry.shape, None, entry.nullable)
    if not isinstance(entry, tuple | list) or len(entry) not in (3, 4):
        raise ValueError(
            f"Each of edit_fields must be (name, numpy_dtype, shape, nullable), but got {entry!r}."
        )
    name, numpy_dtype, shape, nullable = edit_field(*entry)
    return UnischemaField(name, numpy_dtype, shape, None, nullable)


def _warn_of_unknown(argument: str, names: Iterable[str], known: Iterable[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        warn_caller(f"{argument} names {unknown}, but the fields are {list(known)}.")
