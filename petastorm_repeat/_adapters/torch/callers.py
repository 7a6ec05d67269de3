"""Who is calling. It serves only to refuse what another library would do to a loader without telling it."""

from __future__ import annotations

import traceback
from typing import Any


def objects_calling(package: str, method: str = "") -> list[Any]:
    """The objects of a package whose methods, or that one, have led to this call. The nearest come first."""
    return [
        frame.f_locals["self"]
        for frame, _ in traceback.walk_stack(None)
        if frame.f_globals.get("__name__", "").partition(".")[0] == package
        and method in ("", frame.f_code.co_name)
        and "self" in frame.f_locals
    ]
