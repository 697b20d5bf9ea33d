"""Delay equations beside jitcdde, which compiles the field and its past to C; and estimates of the global error."""

import contextlib
import functools
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate

import odesolve as ode

from .published import PROBLEMS, Problem
from .stiff import matched
from .timing import Row, costing, growth, race, versus

_DIGITS = 5


class Equation(NamedTuple):
    """`rate(y, delayed, parameters, tanh)` serves NumPy, JAX and symbols alike. The history is constant."""

    name: str
    rate: Callable[..., list[Any]]
    parameters: tuple[float, ...]
    delay: float
    y0: tuple[float, ...]
    t1: float

    @property
    def ts(self) -> np.ndarray:
        return np.linspace(0, self.t1, 11)[1:]


def _ring(y: Any, past: Any, p: Any, tanh: Any) -> list[Any]:
    return [-y[i] + p[0] * (-1 if i == 0 else 1) * tanh(past[i - 1]) + p[1] * tanh(y[(i + 1) % 10]) for i in range(10)]


MACKEY_GLASS = Equation(
    "Mackey–Glass",
    lambda y, past, p, _: [p[0] * past[0] / (1 + past[0] ** 10) - p[1] * y[0]],
    (0.2, 0.1),
    17,
    (1.2,),
    1000,
)
_OTHERS = (
    Equation("Hutchinson's equation", lambda y, past, p, _: [p[0] * y[0] * (1 - past[0])], (1.8,), 1, (0.5,), 100),
    Equation("A ring of 10 neurons", _ring, (2, 0.2), 1.5, tuple(np.cos(np.arange(10.0))), 100),
)


def _by_steps(equation: Equation) -> np.ndarray:
    """The method of steps, in SciPy."""

    def field(t: float, y: np.ndarray, before: Any) -> list[Any]:
        return equation.rate(y, before(t - equation.delay), equation.parameters, np.tanh)

    pieces: list[Any] = [lambda t: np.array(equation.y0)]
    for t in np.arange(0, equation.t1 + 1e-9, equation.delay):
        options = {"args": (pieces[-1],), "rtol": 3e-14, "atol": 1e-14, "dense_output": True}
        pieces.append(scipy.integrate.solve_ivp(field, (t, t + equation.delay), pieces[-1](t), "DOP853", **options).sol)
    return np.array([pieces[1 + int(t // equation.delay)](t) for t in equation.ts])


def _ours(equation: Equation, parameters: Any, delay: Any, tolerance: Any) -> jax.Array:
    y0, controller = np.array(equation.y0), ode.PIDController(tolerance, tolerance)
    term = ode.DelayTerm(lambda t, y, past, p: equation.rate(y, past[0], p, jnp.tanh), delay, lambda t, _: y0)
    options = {"stepsize_controller": controller, "saveat": ode.SaveAt(ts=equation.ts), "max_steps": 50_000}
    return ode.diffeqsolve(term, ode.Tsit5(), 0, equation.t1, None, y0, parameters, **options).ys


def _jitcdde(equation: Equation) -> Callable[[float], np.ndarray]:
    import jitcdde
    import symengine

    now, past = ([jitcdde.y(i, *when) for i in range(len(equation.y0))] for when in ([], [jitcdde.t - equation.delay]))
    solver = jitcdde.jitcdde(equation.rate(now, past, equation.parameters, symengine.tanh), verbose=False)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # Its build would read our pyproject.toml.
        solver.compile_C(simplify=False)

    def solve(tolerance: float) -> np.ndarray:
        solver.purge_past()
        solver.constant_past(equation.y0)
        solver.set_integration_parameters(rtol=tolerance, atol=tolerance, min_step=1e-14, first_step=0.01)
        solver.adjust_diff(1e-12)
        return np.array([solver.integrate(t) for t in equation.ts])

    return solve


def _calls(equation: Equation) -> tuple[Any, Any]:
    reference, tried = _by_steps(equation), 10.0 ** -np.arange(3, 13.1, 0.25)
    ours = functools.partial(jax.jit(functools.partial(_ours, equation)), *_arguments(equation))

    def digits(ys: Any) -> float:
        return float(-np.log10(np.max(abs(np.asarray(ys) - reference))))

    return matched(ours, digits, _DIGITS, True, tried), matched(_jitcdde(equation), digits, _DIGITS, False, tried)


def _arguments(equation: Equation) -> tuple[jax.Array, jax.Array]:
    return jnp.array(equation.parameters, float), jnp.array([equation.delay], float)


def delays() -> Iterator[Row]:
    for equation in (MACKEY_GLASS, *_OTHERS):
        with warnings.catch_warnings(action="ignore"):
            ours, theirs = _calls(equation)
            yield versus(f"{equation.name}, against jitcdde", *race({"ours": ours, "theirs": theirs}).values(), 1)
        gradient = jax.jit(jax.grad(lambda *x, e=equation: jnp.sum(_ours(e, *x) ** 2), (0, 1)))
        best = race({"gradient": functools.partial(gradient, *ours.args), "solve": ours})
        yield costing(f"{equation.name}: the gradient in its parameters and delay, and the solve", *best.values(), 6)
    spans = [jax.jit(functools.partial(_ours, MACKEY_GLASS._replace(t1=t1))) for t1 in (2000, 20_000)]
    best = race({str(i): functools.partial(x, *_arguments(MACKEY_GLASS), jnp.array(1e-6)) for i, x in enumerate(spans)})
    yield growth("Mackey–Glass over ten times the span", *best.values())


def _published(problem: Problem, solver: ode.AbstractSolver, estimates: bool, rtol: Any) -> tuple[Any, Any]:
    term, controller = (
        ode.ODETerm(problem.f, mass_matrix=problem.mass_matrix),
        ode.PIDController(rtol, rtol * problem.atol_over_rtol),
    )
    options = {"stepsize_controller": controller, "max_steps": 50_000, "estimate_error": estimates}
    solution = ode.diffeqsolve(term, solver, problem.t0, problem.t1, None, problem.y0, problem.args, **options)
    return solution.ys, solution.ys_error


def global_error() -> Iterator[Row]:
    """Each method on each published problem of its kind, at nine tolerances."""
    tolerances, total = [jnp.asarray(x) for x in 10.0 ** -np.arange(4, 8.1, 0.5)], []
    for solver in (ode.Tsit5(), ode.Dopri5(), ode.DOP853(), ode.Rodas5P(), ode.Radau5(), ode.BDF()):
        ratios, costs, is_stiff = [], [], not isinstance(solver, ode.AbstractERK)
        for problem in (x for x in PROBLEMS.values() if x.stiff == is_stiff):
            calls = {str(x): jax.jit(functools.partial(_published, problem, solver, x)) for x in (True, False)}
            for ys, errors in map(calls["True"], tolerances):
                ratios.append(np.linalg.norm(errors) / np.linalg.norm(ys - problem.reference))
            costs.append(race({name: lambda x=x: list(map(x, tolerances)) for name, x in calls.items()}, 1, 2).values())
        name, close = type(solver).__name__, abs(np.log(ratios)) < np.log(3)
        total += list(close)
        yield Row(f"{name}: estimates within a factor of 3", f"{close.sum()} of {len(close)}")
        yield costing(
            f"{name}: with the estimate and without, at worst", *max(map(list, costs), key=lambda x: x[0] / x[1]), 3.5
        )
    yield Row("All estimates within a factor of 3", f"{np.mean(total):.0%}", "≥ 90%", bool(np.mean(total) < 0.9))
