"""Finding the compiled stretch for a plan: in memory, in the cache folder, or by compiling it."""

import contextlib
import pickle
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core import cache
from .._core.forking import history
from .._core.recent import remembered
from .._linalg.pattern import Pattern
from .._native.direct import Image, Procedure
from .arguments import Method
from .late import with_jax
from .plan import Labels, Plan, Result, Stepper
from .provenance import content_key, is_unchanged

FIRST_STEPS = 8


class Native(NamedTuple):
    """A stretch that is one kernel."""

    image: Image
    labels: Labels


class _Direct:
    def __init__(self, native: Native) -> None:
        self._procedure, self.labels, self.pace = Procedure(native.image), native.labels, FIRST_STEPS

    def advance(self, operands: Sequence[Any], read: Callable[[list[Any]], Result]) -> Result:
        return self._procedure(operands, read)


def _made(plan: Plan) -> Stepper:
    key = None
    with contextlib.suppress(Exception):  # If LLVM cannot run, compiling finds that out and says why.
        key = content_key(plan) if cache.folder() is not None and plan.backend != "xla" else None
        if key is not None and (stored := cache.read(key)) is not None:
            return _Direct(pickle.loads(stored))
    if not isinstance(found := with_jax.compiled(plan), Native):
        return found
    if key is not None and not found.image.calls and found.labels.interpolants is None and is_unchanged():
        cache.write(key, pickle.dumps(found))
    return _Direct(found)


def _key(option: Any) -> Hashable:
    if type(option) is np.ndarray:
        return option.dtype, option.shape, option.tobytes()
    return option if option is None or type(option) in (Method, Pattern, bytes, str) else with_jax.key_by_value(option)


_steppers: dict[Hashable, Stepper] = {}


def stepper_for(plan: Plan) -> Stepper:
    """A forked process that cannot use XLA takes a kernel at any size."""
    stepper = remembered(_steppers, (*map(_key, plan.options), *plan[1:]), lambda: _made(plan))
    is_stranded = history.is_cut_off and plan.backend == "auto" and type(stepper) is not _Direct
    return stepper_for(plan._replace(backend="native")) if is_stranded else stepper
