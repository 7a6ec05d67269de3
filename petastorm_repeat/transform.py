"""Transforms that a reader applies in its workers."""

from petastorm_repeat._schema.transform import TransformSpec, edit_field, transform_schema

__all__ = ["TransformSpec", "edit_field", "transform_schema"]
