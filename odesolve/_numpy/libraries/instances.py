"""`dataclasses.replace`, which puts fitted numbers into a set of parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ..objects import Object
from ..values import UNKNOWN, Recording


def _replace(recording: Recording, instance: Any, /, **changes: Any) -> Any:
    """Each field must be an argument of the class, and each argument a field."""
    cls: Any = type(instance._original) if type(instance) is Object else None
    names = [x.name for x in dataclasses.fields(cls) if x.init] if dataclasses.is_dataclass(cls) else None
    if names is None or names != list(cls.__dataclass_fields__):
        recording.refuse(f"calls `replace` with {UNKNOWN}, on other than a plain dataclass")
    kept = {name: getattr(instance, name) for name in names if name not in changes}
    return instance._view(cls)(**kept, **changes)


FUNCTIONS: dict[str, Callable[..., Any]] = {"dataclasses.replace": _replace}
OBJECTS: dict[str, Callable[..., Any]] = {}
