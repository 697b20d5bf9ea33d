"""The conditions and effects of an `Event`, bound to a solve. Elements are numbered in the order of the leaves."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from .._control.norm import Taken
from .._core.avals import vary, varying_axes
from .._core.checks import show
from .._core.direction import directed
from .._core.errors import InputError
from .._core.kinds import is_numeric
from .._core.results import RESULTS, SUCCESS, first_failure
from .._core.times import eps
from .._core.trees import cast, read_row, select, stop_gradient, widest_dtype
from .._core.types import Packed, PyTree, Scalar
from .._solvers.method import Interval, Method
from .._terms.conform import conform
from .._tracing.closure import closure_convert
from .._tracing.flow import branch, switch, when
from .crossings import Signs, crossed, fires, first_index, implicit_root, moved, search, signs_at
from .event import Event, accepted_keywords, entries, locates_roots, mirror, tests_steadiness
from .kinks import with_slope_before_jump
from .source import Change, End, Found, Source


class Hit(NamedTuple):
    index: Scalar  # Of the element that fired, or -1.
    at_root: Scalar  # If not, a jump in the state carried it across zero as the step began, or no root is sought.


class Start(NamedTuple):
    """As in SciPy, an element that starts at zero fires there if the first step moves it in its direction."""

    is_open: Array  # For each element, until that step.
    has_fired: Array


class Seen(NamedTuple):
    """What the conditions carry from step to step."""

    signs: Signs
    count: Scalar  # Of the events so far.
    fired: Scalar  # The element that ended the last step, or -1.
    start: "Start | None"


class Conditions(Source):
    name, searches = "events", True

    def __init__(self, event: Event, method: Method, keywords: dict[str, Any], t1: Array) -> None:
        self.event, self.equation, self._t1 = event, method.dynamics.equation, t1
        self._rate = method.dynamics.rate
        self._conditions = [(fn, accepted_keywords(fn, keywords)) for fn in entries(event.cond_fn)]
        converted, self._constants = closure_convert(self._evaluate, self.equation.t0, self.equation.y0)
        self.function = Partial(converted, self._constants)  # Of `(t, y)`, in solver time.
        self._function = jax.jit(lambda *arguments: converted(*arguments))
        self._shapes = [aval.shape for aval in converted.out_avals]
        sizes = list(map(math.prod, self._shapes))
        self._is_real = [aval.dtype != bool for aval in converted.out_avals]
        self._owners, is_real = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), np.repeat(self._is_real, sizes)
        self._reals, self._booleans = (np.flatnonzero(flags).astype(np.int32) for flags in (is_real, ~is_real))
        ways = [0 if way is None else 1 if way else -1 for way in entries(event.direction)]
        self._ways = np.repeat(ways, sizes)[self._reals]
        self._effects = entries(event.effect)
        self._stops = np.repeat([effect is None for effect in self._effects], sizes)
        self._dtype = widest_dtype([self.equation.t0, *(x.dtype for x in converted.out_avals if x.dtype != bool)])
        self.changes_state = not self._stops.all()
        self.has_reals = len(self._reals) > 0
        self.finds_roots = self.has_reals and locates_roots(event)
        if not sum(sizes):
            raise InputError("`cond_fn` must return at least one value, but it returned only empty arrays.")

    @property
    def reads_path(self) -> bool:
        return self.has_reals

    def _arguments(self, t: Scalar, y: Packed) -> tuple[Any, ...]:
        return directed(self.equation.direction, t), self.equation.state(y), self.equation.args

    def _evaluate(self, t: Scalar, y: Packed) -> list[Array]:
        values = [fn(*self._arguments(t, y), **keywords) for fn, keywords in self._conditions]
        for value in values:
            if not (is_numeric(value) and jnp.isdtype(jnp.result_type(value), ("bool", "real floating"))):
                raise InputError(
                    f"`cond_fn` must return a boolean or real floating-point array, but got {show(value)}."
                )
        return [jnp.asarray(value) for value in values]

    def _values(self, t: Scalar, y: Packed, real: bool, frozen: bool = True) -> Array:
        arguments = self._constants, *vary((t, list(y)), varying_axes(self.equation.t0))
        return self._joined(self._function(*(stop_gradient(arguments) if frozen else arguments)), real)

    def _joined(self, values: list[Array], real: bool) -> Array:
        dtype = self._dtype if real else bool
        chosen = [cast(x.ravel(), dtype) for x, is_real in zip(values, self._is_real, strict=True) if is_real == real]
        return jnp.concatenate(chosen) if chosen else jnp.zeros(0, dtype)

    def _true_boolean(self, t: Scalar, y: Packed, among: Any = True) -> Scalar:
        return (
            _numbered(self._booleans, first_index(self._values(t, y, False) & among))
            if len(self._booleans)
            else jnp.int32(-1)
        )

    def init(self, y0: Packed) -> Seen:
        return Seen(signs_at(jnp.zeros(len(self._reals), self._dtype)), np.int32(0), np.int32(-1), None)

    def begin(self, state: Seen, first: Interval, y0: Packed) -> tuple[Seen, Scalar]:
        """A real condition that starts at zero does not fire there. A true boolean stops the solve at once."""
        t, length, y = stop_gradient((first.t0, first.t1 - first.t0, list(y0)))
        signs = signs_at(self._values(t, y, True))
        at_root = signs.values == 0
        if self.has_reals:
            signs = when(jnp.any(at_root), lambda old: self._leaving(t, y, length, old, at_root, 0), signs)
        fired = self._true_boolean(t, y, self._stops[self._booleans])
        start = Start(at_root, jnp.zeros_like(at_root)) if self.event._is_scipys else None
        return Seen(signs, state.count, fired, start), first_failure(SUCCESS, fired >= 0, RESULTS.event_occurred)

    def mode(self, state: Seen) -> Scalar | None:
        return state.fired if self.changes_state else None

    def _leaving(self, t: Array, y: Packed, length: Array, signs: Signs, candidates: Array, residual: Scalar) -> Signs:
        """Those `candidates` that are at a root take the side to which the field is carrying them."""
        rate, values = self._rate(t, y), signs.values

        def change(span: Array) -> Array:
            return (
                self._values(t + span, [x + cast(span, x.dtype) * f for x, f in zip(y, rate, strict=True)], True)
                - values
            )

        near, far, farthest = (change(reach * length) for reach in (1e-3, 1, 1e3))
        heading = jnp.sign(jnp.where(near != 0, near, jnp.where(far != 0, far, farthest)))
        heading = jnp.where(jnp.isnan(heading), 0, heading)
        at_root = abs(values) <= jnp.maximum(2 * residual, 1e3 * float(jnp.finfo(values.dtype).eps) ** 0.8 * abs(near))
        held = jnp.where(candidates, jnp.where(at_root, heading, jnp.sign(values)), signs.held)
        leaving = candidates & at_root & (held * values <= 0)
        return Signs(values, held, jnp.where(leaving, held * values, jnp.where(candidates, np.nan, signs.floors)))

    def _restarted(self, seen: Seen, taken: Taken) -> Signs:
        """The signs after any jump at the start of a step."""
        (t, y, *_), own = taken.start, self._reals == seen.fired
        length = jnp.minimum(taken.wanted_end, self._t1) - t

        def after(signs: Signs) -> Signs:
            # The search and the arrival round the interpolant differently, so each has its own residual.
            residual = jnp.maximum(abs(signs.values), abs(self._values(t, taken.before.y, True)))
            return self._leaving(t, y, length, signs._replace(values=self._values(t, y, True)), own, residual)

        return when(taken.step.after_jump, after, seen.signs)

    def search(self, state: Seen, taken: Taken, end: End, accepted: Scalar) -> Found:
        """A boolean fires at the end of a step, and so does a real condition if no root is sought."""
        no = jnp.array(False)
        hit, root, t, signs, piles_up = Hit(self._true_boolean(*end), no), jnp.int32(-1), end[0], state.signs, no
        if self.has_reals:
            real, t, signs, piles_up = self._first_root(taken, end[0], state, accepted)
            hit = select(real.index >= 0, real, hit)
            root = jnp.where(accepted & self.finds_roots, real.index, -1)
        hit = hit._replace(index=jnp.where(accepted, hit.index, -1))
        fired = hit.index >= 0
        y = branch(self.finds_roots and root >= 0, lambda: taken.path()(t), lambda: list(end[1]))
        code = first_failure(SUCCESS, accepted & jnp.any(jnp.isnan(signs.values)), RESULTS.nonfinite_condition)
        start = state.start and self._started(state, signs, t > taken.step.t0)
        if start is not None:
            code = first_failure(code, accepted & jnp.any(start.has_fired & self._stops), RESULTS.event_occurred)
        change = Change(is_pinned=fired, state_jumps=fired, code=self._code(code, hit.index, piles_up, state.count))
        seen = select(accepted, Seen(signs, state.count + cast(fired, np.int32), hit.index, start), state)
        return Found(root, t, y, seen, hit, change)

    def _started(self, seen: Seen, signs: Signs, has_moved: Scalar) -> Start:
        """After a step that ends with these `signs`."""
        (is_open, has_fired), held = seen.start, seen.signs.held  # type: ignore[misc]
        heading = jnp.where(held != 0, held, jnp.sign(signs.values))
        fires = is_open & has_moved & (heading * self._ways.astype(heading.dtype) >= 0)
        return Start(is_open & ~has_moved, has_fired | fires)

    def _code(self, code: Scalar, index: Scalar, piles_up: Scalar, count: Scalar) -> Scalar:
        fired = index >= 0
        if not self.changes_state:
            return first_failure(code, fired, RESULTS.event_occurred)
        stops = read_row(jnp.asarray(self._stops), jnp.maximum(index, 0))
        code = first_failure(code, fired & stops, RESULTS.event_occurred)
        code = first_failure(code, fired & piles_up, RESULTS.events_piled_up)
        if self.event._is_scipys:
            return code
        return first_failure(code, fired & (count >= self.event.max_events), RESULTS.max_events_reached)

    def _first_root(self, taken: Taken, end: Array, seen: Seen, wanted: Scalar) -> tuple[Hit, Array, Signs, Scalar]:
        """Also its time, the signs there, and whether it came back to its last root unseen."""
        path, t0 = taken.path(), taken.step.t0
        length, signs = end - t0, self._restarted(seen, taken)

        def time(theta: Array) -> Array:
            return jnp.where(theta >= 1, end, t0 + theta * length)

        def values_at(theta: Array) -> Array:
            return self._values(time(theta), path(time(theta)), True)

        at_once, at_root = jnp.int32(-1), jnp.array(True)
        if signs is not seen.signs:
            at_once = first_index(fires(signs, signs.values, self._ways))
            at_root = (at_once < 0) | read_row(crossed(seen.signs, seen.signs.values), jnp.maximum(at_once, 0))
            signs = select(at_once < 0, moved(signs, signs.values), signs)
        precision = eps(length) * jnp.maximum(abs(end) / length, 1)
        found = search(values_at, signs, self._ways, precision, wanted & (at_once < 0) & (length > 0))
        index = jnp.where(at_once < 0, found.index, at_once)
        # A root a few floats short of the end would leave a step too short to take.
        t = time(jnp.where(1 - found.theta <= 16 * precision, jnp.ceil(found.theta), found.theta))
        return Hit(_numbered(self._reals, index), at_root), jnp.where(at_root, t, t0), found.signs, found.unresolved

    def goes_on(self, state: Seen) -> Scalar:
        """Elements that reach zero together fire in turn."""
        if not (self.changes_state and len(self._reals) > 1):
            return False
        others = fires(state.signs, state.signs.values, self._ways) & (self._reals != state.fired)
        return (state.fired >= 0) & jnp.any(others)

    def arrival(self, mode: Any, taken: Taken, index: Scalar, t: Array, note: Hit) -> End:
        approach = with_slope_before_jump(taken.path(), self._rate, t, taken.step)
        place = jnp.sum(self._reals < index, dtype=np.int32)
        root = implicit_root(lambda t: self._values(t, approach(t), True, frozen=False), place, t)
        t = jnp.where(note.at_root, root, taken.step.t0)
        return t, approach(t)

    def row(self, mode: Any, taken: Taken, t_next: Array, note: Hit) -> Scalar:
        return note.index

    def slope(self, index: Scalar, t: Array, y: Packed, change: Packed) -> Array:
        """Of the real element `index` along a `change` of the state. For any other it is zero."""
        function = functools.partial(self._function, stop_gradient(self._constants), t)
        slopes = jax.jvp(lambda y: self._joined(function(y), True), (list(y),), (list(change),))[1]
        return jnp.sum(jnp.where(self._reals == index, slopes, 0))

    def is_steady(self, index: Scalar) -> Scalar:
        """Whether element `index` is a test for a steady state. It is a Python `False` if none is."""
        owners = [i for i, (fn, _) in enumerate(self._conditions) if tests_steadiness(fn)]
        return bool(owners) and jnp.any(np.flatnonzero(np.isin(self._owners, owners)).astype(np.int32) == index)

    def effect(self, mode: Scalar, t: Array, y: Packed) -> Packed:
        def changed(effect: Callable[..., PyTree]) -> Packed:
            arguments = self._arguments(t, y)
            return self.equation.layout.pack(conform(effect(*arguments), arguments[1], "An event's `effect`"))

        if not self.changes_state:
            return y
        distinct = list({id(effect): effect for effect in self._effects if effect is not None}.values())
        numbers = [next((i + 1 for i, x in enumerate(distinct) if x is effect), 0) for effect in self._effects]
        which = read_row(jnp.asarray(np.array([0, *np.array(numbers)[self._owners]], np.int32)), mode + 1)
        return switch(which, [lambda: list(y), *(functools.partial(changed, x) for x in distinct)])

    def mask(self, index: Scalar) -> PyTree:
        flags = np.arange(len(self._owners), dtype=np.int32) == jnp.asarray(index)
        parts = lax.split(flags, list(map(math.prod, self._shapes)))
        return mirror(self.event, [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)])


def _numbered(numbers: np.ndarray, place: Scalar) -> Scalar:
    """The number of the element at `place` among the real or boolean ones, or -1."""
    if numbers[-1] == len(numbers) - 1:
        return place
    return jnp.where(place < 0, -1, read_row(jnp.asarray(numbers), jnp.maximum(place, 0)))
