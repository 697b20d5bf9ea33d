"""Events and impulses, as users state them."""

import abc
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np
import optimistix as optx
from jax import Array

from .._control.base import AbstractAdaptiveStepSizeController
from .._control.tolerance import error_size
from .._core.checks import optional_count, require_function, require_instance, show
from .._core.errors import InputError
from .._core.norms import largest
from .._core.time_checks import as_times
from .._core.types import Norm, PyTree, Scalar
from .._terms.directed import is_ode, summands

_DEFAULT_MAX_EVENTS = 1024


def _is_entry(x: Any) -> bool:
    return x is None or callable(x)


def _mirroring(name: str, value: PyTree, conditions: PyTree) -> PyTree:
    """One value for all the conditions, or a pytree of them like the conditions'."""
    structure = jax.tree.structure(conditions, is_leaf=_is_entry)
    leaves, given = jax.tree.flatten(value, is_leaf=_is_entry)
    if jax.tree_util.treedef_is_leaf(given) and len(leaves) == 1:
        return structure.unflatten(leaves * structure.num_leaves)
    if given != structure:
        raise InputError(f"`{name}` must be one value or mirror `cond_fn`, {structure}, but it is {given}.")
    return value


class Event(eqx.Module):
    """Stop a solve when a condition is met, or change its state and go on.

    A real condition fires where it reaches zero, a boolean one at the end of a step in which it is true. One that
    returns an array is a condition for each element. Of several in one step, the earliest fires.

    Args:
        cond_fn: A function of `(t, y, args)`, or a pytree of them. If it takes keywords, it also gets `diffeqsolve`'s
            `terms`, `solver`, `t0`, `t1`, `dt0`, `saveat`, `stepsize_controller` and `max_steps`.
        root_finder: With any Optimistix root finder here, or with an `effect`, a real condition's root is located to
            the precision in use, by bisection. Otherwise the solve stops at the end of the step.
        direction: `True` to fire only on rising to zero as the solve proceeds, `False` only on falling, `None` for
            both. It may mirror `cond_fn`.
        effect: A function of `(t, y, args)` that returns the state to go on from. It may mirror `cond_fn`, with
            `None` for a condition that stops the solve.
        max_events: The most events to record; one more with an effect ends the solve. The default is 1,024.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import Event, ODETerm, Tsit5, diffeqsolve
        >>> fall = ODETerm(lambda t, y, args: jnp.stack([y[1], -10]))
        >>> bounce = Event(lambda t, y, args: y[0], effect=lambda t, y, args: y * jnp.array([1, -0.5]), max_events=3)
        >>> print(diffeqsolve(fall, Tsit5(), 0, 2.2, 0.3, jnp.array([5.0, 0.0]), event=bounce).event_ts.round(3))
        [ 1.  2. inf]
    """

    cond_fn: PyTree
    direction: PyTree
    root_finder: optx.AbstractRootFinder | None
    effect: PyTree
    max_events: int
    # Whether the solve goes on beyond `max_events`, recording no more, and a condition can fire at the start.
    _is_scipys: ClassVar[bool] = False

    def __init__(
        self,
        cond_fn: PyTree,
        root_finder: optx.AbstractRootFinder | None = None,
        direction: PyTree = None,
        *,
        effect: PyTree = None,
        max_events: int | None = None,
    ) -> None:
        self.cond_fn, self.root_finder = cond_fn, root_finder
        self.direction, self.effect = _mirroring("direction", direction, cond_fn), _mirroring("effect", effect, cond_fn)
        self.max_events = optional_count("max_events", max_events, 1) or _DEFAULT_MAX_EVENTS
        if not entries(cond_fn):
            raise InputError(f"`cond_fn` must hold at least one function, but got {show(cond_fn)}.")
        for condition, way, change in zip(*map(entries, (cond_fn, self.direction, self.effect)), strict=True):
            require_function("cond_fn", condition, "t", "y", "args")
            if not (way is None or isinstance(way, bool | np.bool_) or (type(way) is int and way in (0, 1))):
                raise InputError(
                    f"`direction` must be None, True for rising or False for falling, but got {show(way)}."
                )
            if change is not None:
                require_function("effect", change, "t", "y", "args")
        if not (
            root_finder is None or isinstance(root_finder, optx.AbstractLeastSquaresSolver | optx.AbstractMinimiser)
        ):
            require_instance("root_finder", root_finder, optx.AbstractRootFinder, "optimistix.Newton(rtol, atol)")


def entries(tree: PyTree) -> list[Any]:
    """The entry for each condition, of a field of an `Event`."""
    return jax.tree.leaves(tree, is_leaf=_is_entry)


def locates_roots(event: Event | None) -> bool:
    return event is not None and (event.root_finder is not None or bool(jax.tree.leaves(event.effect)))


def mirror(event: Event, values: list[Any]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(event.cond_fn, is_leaf=_is_entry), values)


def accepted_keywords(fn: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    parameters = list(inspect.signature(fn).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return keywords
    names = [x.name for x in parameters if x.kind is x.KEYWORD_ONLY]
    return {name: keywords[name] for name in names if name in keywords}


class Impulses(eqx.Module):
    """Change the state at known times, such as doses.

    What is saved at such a time is the state just before the change. So one at `t0` acts and one at `t1` does not,
    and a solve that is split there applies it once. Those outside the solve are ignored.

    Args:
        ts: The times, in any order. Equal times act in the order of their indices.
        effect: A function of `(index, t, y, args)` that returns the new state. `index` is the place in `ts`.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import Impulses, ODETerm, SaveAt, Tsit5, diffeqsolve
        >>> doses = Impulses([0, 1], lambda i, t, y, amounts: y + amounts[i])
        >>> term, saveat = ODETerm(lambda t, y, args: 0), SaveAt(ts=[0, 1, 2])
        >>> print(diffeqsolve(term, Tsit5(), 0, 2, 0.3, 0.0, jnp.array([5, 3]), saveat=saveat, impulses=doses).ys)
        [0. 5. 8.]
    """

    ts: Any
    effect: Callable[[Array, Scalar, PyTree, PyTree], PyTree]

    def __init__(self, ts: Any, effect: Callable[[Array, Scalar, PyTree, PyTree], PyTree]) -> None:
        self.ts, self.effect = as_times("ts", ts), effect
        require_function("effect", effect, "index", "t", "y", "args")


class _SteadyState(eqx.Module):
    rtol: PyTree
    atol: PyTree
    norm: Norm | None

    def __call__(
        self, t: Scalar, y: PyTree, args: PyTree, *, terms: PyTree, solver: Any, stepsize_controller: Any, **_: Any
    ) -> Scalar:
        if (self.rtol is None or self.atol is None) and not isinstance(
            stepsize_controller, AbstractAdaptiveStepSizeController
        ):
            raise InputError("`steady_state_event` needs `rtol` and `atol`, unless an adaptive controller has them.")
        rtol = stepsize_controller.rtol if self.rtol is None else self.rtol
        atol = stepsize_controller.atol if self.atol is None else self.atol
        if is_ode(terms) and len(parts := summands(terms)) > 1 and hasattr(terms, "vf"):
            rate = jax.tree.map(lambda *xs: sum(xs), *(term.vf(t, y, args) for term in parts))
        else:
            rate = solver.func(terms, t, y, args)
        return error_size(rtol, atol, self.norm or largest, rate, y, y) < 1


def steady_state_event(rtol: PyTree = None, atol: PyTree = None, norm: Norm | None = None) -> Callable[..., Scalar]:
    """A condition for `Event` that is true once |f| < atol + rtol |y| in every component.

    The tolerances default to the controller's. A `norm` reduces the ratios of the two sides in place of their maximum.

    Example:
        >>> from odesolve import Event, ODETerm, Tsit5, diffeqsolve, steady_state_event
        >>> term, event = ODETerm(lambda t, y, args: 2 - y), Event(steady_state_event(0, 1e-3))
        >>> round(float(diffeqsolve(term, Tsit5(), 0, float("inf"), 0.5, 0.0, event=event).ys[0]), 2)
        2.0
    """
    return _SteadyState(rtol, atol, norm)


class _Reached(NamedTuple):
    tprev: Scalar
    y: PyTree


class AbstractDiscreteTerminatingEvent(eqx.Module):
    """Deprecated, for `Event`. It is called with a state that has the time `tprev` and the solution `y`."""

    @abc.abstractmethod
    def __call__(self, state: Any, **kwargs: Any) -> Scalar: ...


class DiscreteTerminatingEvent(AbstractDiscreteTerminatingEvent):
    """Deprecated, for `Event` with a boolean condition."""

    cond_fn: Callable[..., Scalar]

    def __call__(self, state: Any, **kwargs: Any) -> Scalar:
        return self.cond_fn(state, **kwargs)


class SteadyStateEvent(AbstractDiscreteTerminatingEvent):
    """Deprecated, for `Event(steady_state_event(...))`."""

    rtol: PyTree = None
    atol: PyTree = None
    norm: Norm | None = None

    def __call__(self, state: Any, **kwargs: Any) -> Scalar:
        return _SteadyState(self.rtol, self.atol, self.norm)(state.tprev, state.y, **kwargs)


def tests_steadiness(condition: Any) -> bool:
    return isinstance(getattr(condition, "event", condition), _SteadyState | SteadyStateEvent)


class OnState(eqx.Module):
    """A deprecated event as a condition."""

    event: AbstractDiscreteTerminatingEvent

    def __call__(self, t: Scalar, y: PyTree, args: PyTree, **keywords: Any) -> Scalar:
        return self.event(_Reached(t, y), args=args, **keywords)
