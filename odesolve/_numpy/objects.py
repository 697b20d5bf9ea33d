"""What a recorded function sees of the user's own objects, classes and modules."""

import dataclasses
import enum
import functools
import types
from typing import Any

from .foreign import Viewer
from .values import StandIn, revealed

_FORWARDED = """
    abs add bool call contains float format getitem iadd imul int isub iter itruediv len matmul mul neg pow radd repr
    rmatmul rmul rsub rtruediv setitem str sub truediv
"""
Attributes = dict[tuple[int, str], Any]
"""By the identity of an object and a name, that object."""


class Object(StandIn):
    """An attribute that the function sets is kept here for one run, and never reaches the original.

    That is all that a *scratch* attribute needs: one that no run reads before it has written it.
    """

    __slots__ = ("_original", "_read", "_set", "_view", "_written")

    def __init__(self, original: Any, view: Viewer) -> None:
        values: tuple[Any, ...] = original, set(), {}, view, set()
        for name, value in zip(Object.__slots__, values, strict=True):
            object.__setattr__(self, name, value)

    __class__ = property(lambda self: type(self._original))

    def __getattr__(self, name: str) -> Any:
        original, view = self._original, self._view
        if name in self._set:
            return self._set[name]
        if isinstance(original, type):
            return view(getattr(original, name))
        if type(found := getattr(type(original), name, None)) is property:
            return view(found.fget)(self)
        self._read.update(vars(original) if name == "__dict__" else [name])
        try:
            return view(object.__getattribute__(original, name))
        except AttributeError:
            if type(missing := getattr(type(original), "__getattr__", None)) is types.FunctionType:
                return view(missing)(self, name)
            return view(getattr(original, name))

    def __setattr__(self, name: str, value: Any) -> None:
        cls = type(self._original)
        is_plain = cls.__setattr__ in (object.__setattr__, types.SimpleNamespace.__setattr__)
        if type(found := getattr(cls, name, None)) is property and found.fset is not None and is_plain:
            return self._view(found.fset)(self, value)
        if not is_plain or (hasattr(found, "__set__") and type(found) is not types.MemberDescriptorType):
            self._change()
        if name in self._read:
            self._view.recording.refuse_effect(f"changes the attribute `{name}`, which it also reads")
        self._set[name] = value
        return self._written.add(name)

    def _change(self, *_: Any) -> None:
        self._view.recording.refuse_effect(f"changes a `{type(self._original).__name__}` outside itself")

    __delattr__ = __delitem__ = _change

    def __eq__(self, other: object) -> bool:
        return self._original == revealed(other)

    def __hash__(self) -> int:
        return hash(self._original)

    def _special(self, name: str, *args: Any, **options: Any) -> Any:
        if isinstance(self._original, type) and name == "__call__":
            return _instance(self._original, self._view, args, options)
        if not hasattr(type(self._original), name):
            return _WITHOUT[name](self) if name in _WITHOUT else NotImplemented
        return self.__getattr__(name)(*args, **options)


def _cannot(self: Object) -> None:
    raise TypeError(f"A `{type(self._original).__name__}` does not support this.")


_WITHOUT: dict[str, Any] = {"__bool__": lambda x: bool(x._original)}
_WITHOUT |= dict.fromkeys(("__call__", "__contains__", "__getitem__", "__neg__", "__abs__", "__setitem__"), _cannot)

for _name in (f"__{x}__" for x in _FORWARDED.split()):
    setattr(Object, _name, functools.partialmethod(Object._special, _name))


def _only_stores(cls: type) -> bool:
    """Whether making an instance runs none of the user's code."""
    if dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        has_factories = any(x.default_factory is not dataclasses.MISSING for x in dataclasses.fields(cls))
        is_generated = cls.__init__.__code__.co_filename == "<string>"
        return is_generated and not (has_factories or hasattr(cls, "__post_init__"))
    return issubclass(cls, enum.Enum) or (tuple in cls.__bases__ and hasattr(cls, "_fields"))


def _instance(cls: type, view: Viewer, args: Any, options: Any) -> Any:
    if _only_stores(cls):
        return view(cls(*args, **options))
    if cls.__new__ is not object.__new__ or type(cls).__call__ is not type.__call__:
        view.recording.refuse(f"makes a `{cls.__name__}`")
    instance = view(object.__new__(cls))
    if cls.__init__ is not object.__init__:  # type: ignore[misc]
        view(cls.__init__)(instance, *args, **options)  # type: ignore[misc]
    return instance


def attributes(objects: list[Object]) -> tuple[Attributes, Attributes]:
    """Those that were read from the originals, and those that were set."""
    read = {(id(x._original), name): x._original for x in objects for name in x._read}
    return read, {(id(x._original), name): x._original for x in objects for name in x._written}
