"""The sources and the norms that a solve needs. A new kind of either joins its list here."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from .._control.controller import Controller
from .._control.norm import Norm
from .._core.derivatives import is_differentiated
from .._core.direction import directed
from .._core.types import Packed, PyTree
from .._delays.delays import Delays
from .._events.breakpoints import Finish, ImpulseTimes, Jumps, StepTimes, given_times
from .._events.conditions import Conditions
from .._events.knots import Controlled, Knots
from .._events.source import Room, Source
from .._events.switches.gauge import JumpGauge
from .._events.switches.missed import MissedSwitches
from .._events.switches.switches import Switches
from .._field.places import TimeTables
from .._solvers.method import Accuracy, Method
from .._terms.base import ODETerm, is_term
from .._terms.conform import conform
from .._terms.delay import with_past
from .._terms.directed import is_ode, summands
from .._terms.dynamics import StiffDynamics
from .._terms.equation import Equation
from .._tracing.closure import closure_convert
from .._tracing.jaxprs import walk
from .._tracing.primitives import READS
from .binding import Bound, obstacle
from .growth import GrowthWatch
from .integrals import QuadratureError
from .positivity import Positivity
from .problem import Problem
from .strays import StrayGuard


class Parts:
    """`problem` has the user's own terms, and `public` is its controller in solver time."""

    def __init__(
        self, problem: Problem, bound: Bound, method: Method, controller: Controller, accuracy: Accuracy, room: Room,
        public: Any, delays: Delays | None,
    ) -> None:  # fmt: skip
        self._problem, self._bound, self._method, self._controller = problem, bound, method, controller
        self._accuracy, self._room, self._times, self._delays = accuracy, room, controller.times, delays
        self._step_ts, self._jump_ts = (given_times(public, x, self._times.t0.dtype) for x in ("step_ts", "jump_ts"))
        self._has_impulses = problem.impulses is not None and len(problem.impulses.ts) > 0
        self.conditions = problem.event and Conditions(problem.event, method, problem.keywords, self._times.t1)
        has_effects = bool(self.conditions and self.conditions.changes_state)
        self.finish = Finish(self._times, not controller.lands_exactly and self._jump_ts is None, has_effects)
        self.sensitivity = problem.sensitivity(problem, method, controller, accuracy, room)
        unpack = bound.equation.layout.unpack
        self._gauge = None if bound.field is None else JumpGauge(bound.field, unpack, accuracy, self._times)
        self.switches = self._switches(has_effects or self._has_impulses)
        self._knots = self._knots_of_tables()

    def sources(self) -> list[Source]:
        """In the locator's order."""
        times, impulses = self._times, self._problem.impulses
        sources: list[Any] = [
            None if self._jump_ts is None else Jumps(self._jump_ts, times),
            self.finish,
            ImpulseTimes(impulses, self._bound.equation, times) if impulses and self._has_impulses else None,
            None if self._step_ts is None else StepTimes(self._step_ts, times, self.finish),
            self._knots,
            self.switches,
            self._missed_switches(),
            self._delays,
            self.conditions,
        ]
        return [x for x in sources if x is not None]

    def norms(self) -> list[Norm]:
        """Each sees the error of those before it. The derivative's comes last, as it is the dearest."""
        is_adaptive, clipping, delays = self._controller.is_adaptive, self._bound.clipping, self._delays
        norms: list[Any] = [
            clipping and Positivity(self._bound.equation.layout.pack(clipping.mask), self._method, self._controller),
            delays if is_adaptive and delays and delays.searches else None,
            QuadratureError(self._accuracy) if is_adaptive and self._bound.integrand else None,
            self._knots,
            self._growth_watch(),
            self._stray_guard(),
            self.sensitivity,
        ]
        return [x for x in norms if x is not None]

    def _switches(self, has_effects: bool) -> Switches | None:
        if self._gauge is None or self._bound.hold is None:
            return None
        may_be_moved = has_effects or self._method.dynamics.is_constrained or self._delays is not None
        return Switches(self._gauge, self._bound.hold, self._times, self._room, may_be_moved, self._problem)

    def _missed_switches(self) -> MissedSwitches | None:
        problem, survey, gauge = self._problem, self._bound.survey, self._gauge
        if survey is None or gauge is None:
            return None
        never_held = list(filter(survey.reads_state, survey.sites.located)) if obstacle(problem) else []
        unlocated = [x for x in (*survey.sites.others, *never_held) if not x.is_fixed]
        may_be_let_go = any(not x.is_fixed for group in gauge.field.watched for x in group.sites)
        if not (unlocated or may_be_let_go or survey.suspects):
            return None
        is_retraced = problem.is_retraced is not None
        is_wanted = problem.is_retraced if is_retraced else is_differentiated((problem, survey.constants))
        return MissedSwitches(survey, gauge, unlocated, is_wanted, is_retraced)

    def _knots_of_tables(self) -> Knots | None:
        """A table that is read by a located switch needs nothing more, unless that may run out of rows."""
        problem, equation = self._problem, self._bound.equation
        if not (self._controller.is_adaptive and equation.layout.size):
            return None
        observers = self._observers()
        if equation.traced is not None and READS.isdisjoint(equation.traced.operations) and not observers:
            return None
        tables = self._time_tables(observers)
        is_held = self.switches is not None and not self._room.has_rows
        places = [x for x in tables.places if x.is_observed or not (x.is_switch and is_held and not x.by_state)]
        guarded = [x for x in places if (x.is_in_rate or x.is_observed) and problem.locates_switches]
        timed, followed = [x for x in places if x.inputs and not x.by_state], set(map(id, problem.followed))
        controlled: Controlled = [(x, np.True_) for x in timed if not followed.isdisjoint(map(id, x.inputs))]
        if self.sensitivity is not None:
            controlled = [(x, is_differentiated(x.inputs)) for x in timed]
        if not (guarded or controlled):
            return None
        flags = not self._room.has_rows, is_differentiated((problem, equation.constants))
        return Knots(tables, guarded, controlled, self._method, self._accuracy, self._times, *flags)

    def _observers(self) -> list[Partial]:
        """The integrand and the conditions, as functions of `(t, y)` in solver time, if they read any table."""
        problem, equation = self._problem, self._bound.equation

        def integrand(t: Array, y: Packed) -> PyTree:
            return problem.saveat.integrand(directed(equation.direction, t), equation.state(y), problem.args)  # type: ignore[misc]

        found = [Partial(*closure_convert(integrand, equation.t0, equation.y0))] if problem.saveat.integrand else []
        found += [self.conditions.function] if self.conditions else []
        return [x for x in found if any(y.primitive.name in READS for y in walk(x.func.jaxpr.eqns))]  # type: ignore[attr-defined]

    def _time_tables(self, observers: list[Partial]) -> TimeTables:
        """Those of the terms as they were written, with a delay equation reading its history."""
        problem, t0 = self._problem, self._times.t0
        equation = Equation(with_past(problem.terms), problem.args, self._bound.equation.direction, t0, problem.y0)
        terms, layout = equation.terms, equation.layout

        def read(t: Array, y: Packed) -> tuple[Packed, PyTree]:
            if self._bound.grouped is not None and type(problem.terms) is ODETerm:
                return self._bound.grouped(t, y), []
            state, rate = layout.unpack(y), [jnp.zeros_like(x) for x in y]
            if not is_term(terms):
                found = problem.solver.func(terms, t, state, problem.args)
                if is_ode(terms):
                    return layout.pack(conform(found, state, "The solver's `func`")), []
                return rate, jax.tree.leaves(found)
            for term in filter(is_ode, summands(terms)):
                drift = layout.pack(conform(term.vf(t, state, problem.args), state, "The vector field"))
                rate = [a + b for a, b in zip(rate, drift, strict=True)]
            others = [x.vf_prod(t, state, problem.args, x.contr(t0, t)) for x in summands(terms) if not is_ode(x)]
            return rate, jax.tree.leaves(others)

        def everything(t: Array, y: Packed) -> tuple[Packed, PyTree, PyTree]:
            rate, others = read(t, y)
            return rate, jax.tree.leaves([x(t, y) for x in observers]), others

        return TimeTables(*closure_convert(everything, t0, list(equation.y0), hoist=False))

    def _stray_guard(self) -> StrayGuard | None:
        method, equation = self._method, self._bound.equation
        may_be_stiff = method.is_stiff or method.explicit is not None
        has_signs = equation.has_field and equation.layout.size and not any(map(jnp.iscomplexobj, equation.y0))
        is_wanted = may_be_stiff and has_signs and self._controller.is_adaptive and self._problem.nonnegative is None
        return StrayGuard(method.dynamics, self._accuracy) if is_wanted else None

    def _growth_watch(self) -> GrowthWatch | None:
        """The Jacobian of a delay equation says nothing of what grows in it."""
        dynamics = self._method.dynamics
        is_wanted = getattr(self._problem.solver, "_follows_growth", False) and self._controller.is_adaptive
        if is_wanted and self._delays is None and isinstance(dynamics, StiffDynamics) and dynamics.flat.size:
            return GrowthWatch(dynamics, self._times)
        return None
