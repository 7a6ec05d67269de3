"""Hugging Face's layout: which files a split of a subset has, and the names of its classes."""

from petastorm_repeat._sources.layouts.hugging_face.choice import HubPart, keep_part
from petastorm_repeat._sources.layouts.hugging_face.labels import class_names

__all__ = ["HubPart", "class_names", "keep_part"]
