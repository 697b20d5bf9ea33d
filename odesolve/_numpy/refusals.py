"""Why a function cannot be recorded."""

import linecache
import sys
import sysconfig
import traceback
from pathlib import Path
from types import CodeType
from typing import Any

_LONGEST_QUOTE = 100


class UntraceableError(Exception):
    """Its `reason` says what the function does, and its `place` where."""

    reaches_jax = False  # Whether the function had met anything that is meant for JAX.

    def __init__(self, reason: str, cure: str = "", place: str = "") -> None:
        super().__init__(reason)
        self.reason, self.cure, self.place = reason, cure, place

    def __str__(self) -> str:
        return f"{self.place}it {self.reason}.{self.cure and ' '}{self.cure}"


class SideEffectError(UntraceableError):
    """The function does more than return a value, or its value does not follow from its arguments."""


class TooManyPathsError(UntraceableError):
    """Another attempt would be as slow, and fail too."""


def place_in(code: CodeType, line: int, quotes: bool = True) -> str:
    """As the start of a sentence."""
    text = linecache.getline(code.co_filename, line).strip() if quotes else ""
    quote = f"in `{text}`, " if 0 < len(text) <= _LONGEST_QUOTE else ""
    return f"at {Path(code.co_filename).name}:{line} {quote}"


def place_of(fn: Any) -> str:
    """Where it is defined."""
    code = getattr(getattr(fn, "func", fn), "__code__", None) or getattr(type(fn).__call__, "__code__", None)
    return place_in(code, code.co_firstlineno, quotes=False) if code else ""


def is_users(frame: Any) -> bool:
    """The copies of the user's functions are known by their globals."""
    return type(frame.f_globals) is not dict


def is_installed(frame: Any) -> bool:
    return frame.f_code.co_filename.startswith(sysconfig.get_path("purelib"))


def refusal(error: type[UntraceableError], reason: str, cure: str = "") -> UntraceableError:
    """At the line of the user's code that is running. An installed package's is named only if there is no other.

    What such a package changes is its own affair, such as a cache, and no sign of a side effect.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_users(frame)]
    if not frames:
        return error(reason, cure)
    own = next((x for x in frames if not is_installed(x)), frames[0])
    error = UntraceableError if error is SideEffectError and own is not frames[0] else error
    return error(reason, cure, place_in(own.f_code, own.f_lineno))
