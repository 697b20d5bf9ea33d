"""The public `while_loop`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._core.avals import avals_of, in_shard_map
from .._core.checks import optional_count, require_function, show
from .._core.errors import InputError
from .._core.kinds import is_numeric
from .._core.trees import cast, widest_dtype
from .._core.types import Leaves, PyTree, Scalar
from .._tracing.closure import closure_convert
from .._tracing.jit import Skeleton, cached_jit, split_arrays
from .build import Loop, run_loop, strong
from .program import Decision, Limits, Step

Carry = TypeVar("Carry")


def while_loop(
    cond: Callable[[Carry], Scalar],
    body: Callable[[Carry], Carry],
    init: Carry,
    *,
    max_steps: int | None = None,
    checkpoints: int | None = None,
) -> Carry:
    """Repeat `carry = body(carry)` while `cond(carry)`, with derivatives in both directions and of any order.

    Choose it over `jax.lax.while_loop` when you need reverse mode, and over `jax.lax.scan` when the number
    of steps is not known beforehand or a tape of all of them would not fit.

    Args:
        cond: Returns a boolean scalar. Like `body`, it may close over arrays and tracers.
        body: Returns a carry of the same structure, shapes and dtypes.
        init: Any pytree. Leaves other than arrays and numbers must come back from `body` unchanged.
        max_steps: Stop after this many steps even if `cond` still holds. `None` for no bound.
        checkpoints: How many carries reverse mode keeps; the others are recomputed. It changes the cost of a
            gradient, never its value. The default is at least √(2 `max_steps`), and more for small carries.

    Example:
        >>> import jax, odesolve
        >>> def first_power_over_20(p):
        ...     return odesolve.while_loop(lambda x: x <= 20, lambda x: x * p, 1.0)
        >>> float(jax.grad(first_power_over_20)(2.0))  # d/dp of p**5
        80.0
    """
    require_function("cond", cond, "carry")
    require_function("body", body, "carry")
    max_steps = optional_count("max_steps", max_steps, 0)
    checkpoints = optional_count("checkpoints", checkpoints, 1)
    init = jax.tree.map(lambda x: jnp.asarray(x) if is_numeric(x) else x, init)
    return _while_loop(cond, body, init, max_steps, checkpoints)


@cached_jit
def _while_loop(cond: Any, body: Any, init: PyTree, max_steps: int | None, checkpoints: int | None) -> PyTree:
    arrays, skeleton = split_arrays(init)
    step, arrays = _traced_body(body, skeleton, arrays)
    bounded = max_steps is not None and max_steps <= jnp.iinfo(jnp.result_type(int)).max

    def keep_going(arrays: Leaves, count: Scalar) -> Scalar:
        flag = cond(skeleton.fill(arrays))
        if not is_numeric(flag) or jnp.shape(flag) != () or jnp.result_type(flag) != np.bool_:
            raise InputError(f"`cond` must return a boolean scalar, but it returned {show(flag)}.")
        return flag & (count < max_steps) if bounded else flag

    def decide(arrays: Leaves, count: Scalar, _: None) -> Step:
        return Step(step(arrays), count + 1, Decision(None, np.True_, ()), ())

    loop = Loop(keep_going, decide, lambda arrays, _: (step(arrays), ()))
    return skeleton.fill(run_loop(loop, arrays, 0, Limits(max_steps if bounded else None, checkpoints)).state)


def _traced_body(body: Any, skeleton: Skeleton, arrays: Leaves) -> tuple[Callable[[Leaves], Leaves], Leaves]:
    """`body` on the carry's arrays, and those arrays with Python numbers promoted as `body` promotes them."""

    def on_arrays(arrays: Leaves) -> Leaves:
        outputs, out_skeleton = split_arrays(body(skeleton.fill(arrays)), is_numeric)
        if (out_skeleton.structure, out_skeleton.leaves) != (skeleton.structure, skeleton.leaves):
            raise InputError(
                "`body` must return a carry with the structure and non-array leaves of `init`. It was given "
                f"{skeleton.fill(avals_of(arrays))} and returned {out_skeleton.fill(avals_of(outputs))}."
            )
        return outputs

    def checked(arrays: Leaves) -> Leaves:
        return [_like(new, old) for new, old in zip(on_arrays(arrays), arrays, strict=True)]

    if any(aval.weak_type for aval in avals_of(arrays)):
        outputs = closure_convert(on_arrays, arrays)[0].out_avals
        arrays = [_promoted(x, aval) for x, aval in zip(arrays, outputs, strict=True)]
    arrays = strong(arrays)
    if in_shard_map():  # The loop may trace again, with a carry that varies over more axes.
        return checked, arrays
    converted, constants = closure_convert(checked, arrays)
    return lambda arrays: converted(constants, arrays), arrays


def _promoted(x: Any, aval: Any) -> Any:
    if not jax.typeof(x).weak_type:
        return x
    return cast(x, widest_dtype([x, aval.dtype]))


def _like(new: Any, old: Any) -> Any:
    aval = jax.typeof(new)
    if aval.shape == old.shape and aval.weak_type and widest_dtype([new, old]) == old.dtype:
        return cast(new, old.dtype)
    if (aval.shape, aval.dtype) != (old.shape, old.dtype):
        raise InputError(
            f"`body` must keep each leaf's shape and dtype, but it turned {jax.typeof(old).str_short()} into "
            f"{aval.str_short()}. Give `init` the type that `body` returns."
        )
    return new
