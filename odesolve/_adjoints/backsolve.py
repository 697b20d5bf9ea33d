"""Derivatives from the continuous adjoint equation, solved backwards with the state: Pontryagin et al. (1962)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from .._control.base import AbstractAdaptiveStepSizeController, AbstractStepSizeController
from .._control.clip import ClipStepSizeController
from .._control.fixed import StepTo
from .._core.avals import avals_of, zeros_of
from .._core.checks import optional_count, require_instance
from .._core.derivatives import is_differentiated
from .._core.errors import InputError
from .._core.norms import largest, rms_norm
from .._core.overrides import replace_fields
from .._core.raising import raise_if
from .._core.results import SUCCESS, result_of, text_of
from .._core.trees import cast, pick, read_row, spread, with_tangent_of
from .._core.types import Mask, PyTree, Scalar
from .._driver.problem import Integrate, Outcome, Problem, Resume
from .._driver.saveat import SaveAt, is_sub, save_y
from .._events.switches.survey import survey
from .._paths.brownian import UnsafeBrownianPath
from .._solvers.base import AbstractItoSolver, AbstractSolver
from .._terms.base import AbstractTerm, ODETerm, brownian_paths
from .._terms.equation import Equation
from .._tracing.flow import frozen
from .._tracing.jit import split_arrays
from .base import AbstractAdjoint, AbstractBuiltInAdjoint
from .field import refuse, refuse_memory
from .system import Closed, adjoint_term, closed_equation

_OPTIONS = ("adjoint", "dt0", "max_steps", "solver", "stepsize_controller", "throw")
_STRAYED = -1


def adjoint_rms_seminorm(x: tuple[PyTree, PyTree, PyTree, PyTree]) -> Scalar:
    """A `norm` for the controller of a `BacksolveAdjoint` that leaves out the parameters' gradients.

    They are plain integrals, which feed back into nothing, so this saves steps: Kidger, Chen and Lyons, ICML 2021.
    """
    return rms_norm(x[:2])


class BacksolveAdjoint(AbstractBuiltInAdjoint):
    """Solve the state and its adjoint backwards from each saved time. Its memory does not grow with the steps.

    Choose it only when even a few checkpoints are too large. It is for reverse mode, is accurate only to the
    tolerances, and fails on equations that are unstable backwards, as stiff and strongly damped ones are.

    Args:
        **kwargs: `solver`, `stepsize_controller`, `dt0`, `max_steps`, `throw` and `adjoint` for the backward solves,
            in place of those of the forward one.

    Example:
        >>> import jax
        >>> from odesolve import BacksolveAdjoint, ODETerm, Tsit5, diffeqsolve
        >>> def final(rate):
        ...     term = ODETerm(lambda t, y, args: rate * y)
        ...     return diffeqsolve(term, Tsit5(), 0, 2, 0.1, 1.0, adjoint=BacksolveAdjoint()).ys[0]
        >>> round(float(jax.grad(final)(0.0)), 3)
        2.0
    """

    kwargs: dict[str, Any]

    def __init__(self, **kwargs: Any) -> None:
        if unknown := sorted(set(kwargs) - set(_OPTIONS)):
            raise InputError(f"`BacksolveAdjoint` takes {_OPTIONS}, but got {unknown}.")
        for name, kind, example in (
            ("solver", AbstractSolver, "Tsit5()"),
            ("stepsize_controller", AbstractStepSizeController, "PIDController(rtol, atol)"),
            ("adjoint", AbstractAdjoint, "RecursiveCheckpointAdjoint()"),
        ):
            if name in kwargs:
                require_instance(name, kwargs[name], kind, example)
        optional_count("max_steps", kwargs.get("max_steps"), 0)
        self.kwargs = kwargs

    def _solve(self, integrate: Integrate, problem: Problem, throw: bool) -> Outcome:
        options = self.kwargs
        solver, controller = (
            options.get("solver", problem.solver),
            options.get("stepsize_controller", problem.controller),
        )
        _check(problem, solver, controller)
        if is_sde := bool(brownian_paths(problem.terms)):
            _check_noise(problem, solver)
        equation, y0 = closed_equation("BacksolveAdjoint", problem)
        forward = problem._replace(is_retraced=is_differentiated((problem.y0, problem.t0, equation)))
        outcome, sub = frozen(lambda: integrate(forward, None)), problem.saveat.subs
        if sub is None:
            return outcome
        parts = [problem.t0[None]] * sub.t0 + [sub.ts] * (sub.ts is not None) + [problem.t1[None]] * sub.t1
        ts = jnp.concatenate([cast(part, problem.t0.dtype) for part in parts])
        arrays, skeleton = split_arrays((solver, _for_any_state(controller), options.get("dt0", problem.dt0)))
        max_steps = optional_count("max_steps", options.get("max_steps", problem.max_steps), 0)
        backwards = _Backwards(
            integrate, skeleton.fill, max_steps, options.get("throw", throw), is_sde, problem.locates_switches
        )
        jumps = getattr(problem.controller, "jump_ts", None)
        saved = _Saved(equation, y0, problem.t0, ts, jumps, arrays, outcome.code == SUCCESS)
        ys, solver_state = _with_adjoint(backwards, (outcome.ys, outcome.resume.solver_state), saved)
        resume = outcome.resume._replace(solver_state=solver_state)
        ys = _refusing_switches(ys, problem, y0)
        return outcome._replace(ts=with_tangent_of(ts, outcome.ts), ys=ys, resume=resume)


def _refusing_switches(ys: PyTree, problem: Problem, y0: PyTree) -> PyTree:
    """The adjoint equation has no term for a switch that moves."""
    if not (problem.locates_switches and isinstance(problem.controller, AbstractAdaptiveStepSizeController)):
        return ys
    found = survey(Equation(problem.terms, problem.args, 1, problem.t0, y0), problem.solver.func)
    return ys if found is None else found.refusing_derivative(ys, "by `BacksolveAdjoint`", "Use the default adjoint")


def _check(problem: Problem, solver: AbstractSolver, controller: AbstractStepSizeController) -> None:
    saveat, subs = problem.saveat, problem.saveat.subs
    refuse_memory("BacksolveAdjoint", problem)
    refuse(
        "BacksolveAdjoint",
        {
            "`SaveAt(subs=...)`": subs is not None and not is_sub(subs),
            "`SaveAt(steps=...)` or `dense=True`": saveat.dense or (is_sub(subs) and subs.steps),
            "`SaveAt(fn=...)`": is_sub(subs) and subs.fn is not save_y,
            "an `event`": problem.event is not None,
            "`impulses`": problem.impulses is not None,
            "`nonnegative`": problem.nonnegative is not None,
            "`StepTo`, unless it is given its own `stepsize_controller`": isinstance(controller, StepTo),
            "a solver of several terms, unless it is given its own `solver`": solver.term_structure
            not in (AbstractTerm, ODETerm),
        },
    )


def _check_noise(problem: Problem, solver: AbstractSolver) -> None:
    """Only a Stratonovich SDE keeps its form when time is reversed."""
    is_unsafe = any(isinstance(path, UnsafeBrownianPath) for path in brownian_paths(problem.terms))
    is_ito = any(isinstance(x, AbstractItoSolver) for x in (problem.solver, solver))
    refuse("BacksolveAdjoint", {"`UnsafeBrownianPath`": is_unsafe, "an SDE and an Itô solver": is_ito})


def _for_any_state(controller: Any) -> AbstractStepSizeController:
    """Tolerances per component mirror the state, not the adjoint system. It gets the tightest."""
    if isinstance(controller, ClipStepSizeController):
        return replace_fields(controller, controller=_for_any_state(controller.controller))
    if not isinstance(controller, AbstractAdaptiveStepSizeController):
        return controller
    leaves = {name: jax.tree.leaves(getattr(controller, name)) for name in ("rtol", "atol")}
    several = {
        name: xs
        for name, xs in leaves.items()
        if len(xs) > 1 or np.ndim(xs[0]) or xs[0] is not getattr(controller, name)
    }
    return replace_fields(
        controller, **{name: functools.reduce(jnp.minimum, map(jnp.min, xs)) for name, xs in several.items()}
    )


class _Backwards(NamedTuple):
    """What is static."""

    integrate: Integrate
    fill: Callable[..., Any]  # From the arrays of the solver, the controller and the first step to those.
    max_steps: int | None
    throw: bool
    is_sde: bool
    locates_switches: bool


class _Saved(NamedTuple):
    equation: Closed
    y0: PyTree
    t0: Array
    ts: Array
    jump_ts: Any
    options: list[Array]
    succeeded: Scalar


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Perturbed:
    """Which of the field's constants are being differentiated, and whether any time is."""

    flags: Mask
    times: bool


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_adjoint(backwards: _Backwards, outputs: PyTree, saved: _Saved) -> PyTree:
    return outputs


def _forward(backwards: _Backwards, outputs: PyTree, saved: _Saved) -> tuple[PyTree, PyTree]:
    times = saved.t0.perturbed or saved.ts.perturbed  # type: ignore[attr-defined]
    for name, part in (("`jump_ts`", saved.jump_ts), ("a term's control", saved.equation.control)):
        if any(leaf.perturbed for leaf in jax.tree.leaves(part)):
            raise InputError(f"`BacksolveAdjoint` cannot differentiate {name}. Use the default adjoint.")
    if times and backwards.is_sde:
        raise InputError("`BacksolveAdjoint` cannot differentiate the times of an SDE. Use the default adjoint.")
    perturbed = _Perturbed(tuple(leaf.perturbed for leaf in saved.equation.field.args[0]), times)
    outputs, saved = jax.custom_derivatives.custom_vjp_primal_tree_values((outputs, saved))
    outputs = _with_adjoint(backwards, outputs, saved)  # So that second derivatives reach the saved states.
    return outputs, (outputs[0], saved, perturbed)


def _backward(backwards: _Backwards, residuals: PyTree, cotangents: PyTree) -> tuple[None, _Saved]:
    ys, saved, flags, field = residuals[0], residuals[1], residuals[2].flags, residuals[1].equation.field
    if not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(cotangents[1])):
        raise InputError("`BacksolveAdjoint` cannot differentiate `solver_state`. Use the default adjoint.")
    of_ys = jax.tree.map(lambda x, y: jnp.zeros_like(y) if isinstance(x, SymbolicZero) else x, cotangents[0], ys)
    earlier = jax.tree.map(lambda x0, x: jnp.concatenate([x0[None], x[:-1]]), (saved.t0, saved.y0), (saved.ts, ys))

    def power(cotangent: PyTree, t: Array, y: PyTree) -> Array:
        products = jax.tree.map(_inner, cotangent, saved.equation.rate(t, y)) if residuals[2].times else ()
        return sum((cast(x, t.dtype) for x in jax.tree.leaves(products)), jnp.zeros_like(t))

    def segment(carry: PyTree, row: PyTree) -> tuple[PyTree, Array]:
        (adjoint, of_params, code, t_failed), (t, y, cotangent, (t_earlier, y_earlier)) = carry, row
        state = y, jax.tree.map(jnp.add, adjoint, cotangent), of_params, None
        (_, adjoint, of_params, _), new = _solve_back(backwards, saved, flags, (t, t_earlier), state, y_earlier)
        failure = (jnp.where(code == SUCCESS, x, old) for x, old in ((new, code), (t, t_failed)))
        return (adjoint, of_params, *failure), power(cotangent, t, y)

    start = *zeros_of(avals_of((saved.y0, pick(field.args[0], flags)))), jnp.asarray(SUCCESS), saved.t0
    (of_y0, of_params, code, t), of_ts = lax.scan(segment, start, (saved.ts, ys, of_ys, earlier), reverse=True)
    gradients = of_params, of_y0, -power(of_y0, saved.t0, saved.y0), of_ts
    failed = (code != SUCCESS) | ~saved.succeeded
    if backwards.throw:
        gradients = raise_if(failed & saved.succeeded, gradients, _describe, code, t)
    # A failed solve has no gradient, unless nothing asks for one.
    blank = jnp.where(largest(of_ys) == 0, 0, np.nan)
    of_params, *others = jax.tree.map(lambda x: jnp.where(failed, cast(blank, x.dtype), x), gradients)
    of_field = jax.tree.unflatten(jax.tree.structure(field), spread(flags, of_params))
    return None, _Saved(Closed(of_field, None), *others, None, None, None)  # type: ignore[call-arg]


_with_adjoint.defvjp(_forward, _backward, symbolic_zeros=True)


def _inner(cotangent: Array, rate: Array) -> Array:
    return jnp.sum(cotangent * rate).real


def _solve_back(
    backwards: _Backwards, saved: _Saved, flags: Mask, ends: tuple[Array, Array], state: PyTree, expected: PyTree
) -> tuple[PyTree, Scalar]:
    """The adjoint system at the earlier end, and a code that also says whether the state came back to `expected`."""
    solver, controller, dt0 = backwards.fill(saved.options)
    start, end = ends[0], jnp.where(saved.succeeded, ends[1], ends[0])
    dt0 = None if dt0 is None else jnp.where(end < start, -1, 1) * abs(cast(dt0, start.dtype))
    term, resume = adjoint_term(saved.equation, flags, backwards.is_sde), Resume(None, None, None)
    problem = Problem(
        term, solver, start, end, dt0, state, None, SaveAt(t1=True), controller, backwards.max_steps, resume, None, None
    )
    followed = tuple(pick(saved.equation.field.args[0], flags))
    problem = problem._replace(locates_switches=backwards.locates_switches, followed=followed)
    outcome = backwards.integrate(problem, None)
    reached, code = read_row(outcome.ys, 0), outcome.code
    if isinstance(controller, AbstractAdaptiveStepSizeController):
        allowed = 0.1 * largest((expected, state[0])) + 100 * cast(controller.atol, float)
        strayed = largest(jax.tree.map(jnp.subtract, reached[0], expected)) > allowed
        code = jnp.where((code == SUCCESS) & strayed, _STRAYED, code)
    return jax.tree.map(lambda x, old: cast(x, old.dtype), reached, state), code


def _describe(code: Any, t: Any) -> str:
    cause = "It did not retrace the forward solution." if code == _STRAYED else text_of(result_of(np.asarray(code)))
    return (
        f"The backward solve of `BacksolveAdjoint` from t = {t!s} failed. {cause} The equation may be unstable "
        "backwards: use the default adjoint, or save at more times."
    )
