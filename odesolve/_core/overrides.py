"""Working with built-in classes that users may have subclassed."""

import inspect
from typing import Any, TypeVar

Module = TypeVar("Module")


def keeps(instance: Any, base: type, *methods: str) -> bool:
    """Whether `instance` is a `base` whose class overrides none of `methods`."""
    return isinstance(instance, base) and all(
        inspect.getattr_static(type(instance), name) is inspect.getattr_static(base, name) for name in methods
    )


def replace_fields(module: Module, **fields: Any) -> Module:
    """A copy of an Equinox module with some fields changed, made without running a subclass's constructor."""
    copy = object.__new__(type(module))
    copy.__dict__.update(vars(module), **fields)
    return copy
