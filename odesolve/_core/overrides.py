"""Working with built-in classes that users may have subclassed."""

import dataclasses
import inspect
from typing import TYPE_CHECKING, Any, TypeVar

import equinox as eqx

Module = TypeVar("Module")
ModuleMeta: Any = type if TYPE_CHECKING else type(eqx.Module)


def keeps(instance: Any, base: type, *methods: str) -> bool:
    """Whether `instance` is a `base` whose class overrides none of `methods`."""
    return base in type(instance).__mro__ and all(
        inspect.getattr_static(type(instance), name) is inspect.getattr_static(base, name) for name in methods
    )


def restore_fields(module: Any, state: dict[str, Any]) -> None:
    """For `__setstate__`. A field that the pickle lacks takes its default."""
    defaults = {x.name: x.default for x in dataclasses.fields(module) if x.default is not dataclasses.MISSING}
    vars(module).update(defaults | state)


def replace_fields(module: Module, **fields: Any) -> Module:
    """A copy of an Equinox module with some fields changed, made without running a subclass's constructor."""
    copy = object.__new__(type(module))
    copy.__dict__.update(vars(module), **fields)
    return copy
