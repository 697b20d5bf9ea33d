"""Stiff solvers at matched correct digits, beside Diffrax, SciPy and compiled peers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate

import odesolve

from . import diffusion
from .published import HIRES, POLLU, ROBER, VDPOL, Problem, correct_digits
from .timing import VERSUS, Row, duration, first_calls, race, verdict, versus
from .workloads import STIFF_METHODS, stiff_solve

Solve = Callable[[Any], Any]
Call = Callable[[], Any]

_TOLERANCES = 10.0 ** -np.arange(2, 11.1, 0.25)
_DIGITS = (4, 6, 8)


def _jitted(lib: Any, method: str, problem: Problem) -> Solve:
    run = jax.jit(functools.partial(stiff_solve, lib, method, problem))
    return functools.partial(run, jnp.asarray(problem.y0), jnp.asarray(problem.args))


def matched(solve: Solve, score: Callable[[Any], float], digits: tuple[int, ...], on_device: bool) -> dict[int, Call]:
    """The call at the loosest tolerance that gives each number of digits, as do the next four: luck does not count."""
    scores: list[float] = []
    tolerances = [jnp.asarray(x) if on_device else float(x) for x in _TOLERANCES]
    for tolerance in tolerances:
        try:
            scores.append(score(solve(tolerance)))
        except jax.errors.JaxRuntimeError:
            scores.append(-np.inf)
        if len(scores) > 4 and min(scores[-5:]) >= max(digits):
            break
    steady = [min(scores[i : i + 5]) for i in range(len(scores) - 4)]
    found = {n: next((i for i, x in enumerate(steady) if x >= n), None) for n in digits}
    return {n: functools.partial(solve, tolerances[i]) for n, i in found.items() if i is not None}


@functools.cache
def _times(problem: Problem) -> dict[int, dict[str, float]]:
    from .native import PEERS

    in_jax = {name: _jitted(odesolve, name, problem) for name in STIFF_METHODS}
    if problem is not VDPOL:  # Diffrax does not finish it at these tolerances.
        in_jax["Diffrax"] = _jitted(diffrax, "Kvaerno5", problem)
    solves = in_jax | {name: build(problem) for name, build in PEERS.items()}
    score = functools.partial(correct_digits, problem)
    calls = {name: matched(solve, score, _DIGITS, name in in_jax) for name, solve in solves.items()}
    return {n: race({name: x[n] for name, x in calls.items() if n in x}, 6 if n == 6 else 2) for n in _DIGITS}


def precision() -> Iterator[Row]:
    from .native import PEERS

    names = (*STIFF_METHODS, "Diffrax", *PEERS)
    yield "Problem", "Digits", *names
    for problem in (ROBER, HIRES, VDPOL, POLLU):
        for digits, times in _times(problem).items():
            yield problem.name, str(digits), *(duration(times[x]) if x in times else "–" for x in names)


def _geometric_mean(name: str, ratios: list[float], target: float) -> Row:
    mean = float(np.exp(np.mean(np.log(ratios))))
    return name, "", "", f"{mean:.2f}×", f"≥ {target}×", verdict(mean >= target)


def stiff() -> Iterator[Row]:
    from .native import PEERS

    yield VERSUS
    times = {problem.name: _times(problem)[6] for problem in (ROBER, HIRES, POLLU, VDPOL)}
    shared = {name: x for name, x in times.items() if "Diffrax" in x}
    for name, x in shared.items():
        yield versus(f"`{name}`: Rodas5P against Diffrax", x["Rodas5P"], x["Diffrax"], 5)
    yield _geometric_mean("Their geometric mean", [x["Diffrax"] / x["Rodas5P"] for x in shared.values()], 20)
    for name, x in shared.items():
        yield versus(f"`{name}`: Kvaerno5 against Diffrax's", x["Kvaerno5"], x["Diffrax"], 3)
    ratios = [min(x.get(peer, np.inf) for peer in PEERS) / x["Rodas5P"] for x in times.values()]
    yield _geometric_mean("Rodas5P against the fastest native peer on each of the four", ratios, 1)
    yield _pollu_gradient()


def _pollu_gradient() -> Row:
    def ozone(rates: Any, tolerance: Any) -> Any:
        return stiff_solve(odesolve, "Rodas5P", POLLU, POLLU.y0, rates, tolerance)[3]

    solve, gradient = jax.jit(ozone), jax.jit(jax.grad(ozone))
    rates, tolerance, step = jnp.asarray(POLLU.args), jnp.asarray(1e-6), 1e-4 * POLLU.args * np.cos(np.arange(25))
    difference = (solve(rates + step, jnp.asarray(1e-12)) - solve(rates - step, jnp.asarray(1e-12))) / 2
    np.testing.assert_allclose(gradient(rates, tolerance) @ step, difference, rtol=1e-4)
    ours, plain = race(
        {"gradient": lambda: gradient(rates, tolerance), "solve": lambda: solve(rates, tolerance)}
    ).values()
    name = "Gradient of `pollu`, against its solve"
    return name, duration(ours), duration(plain), f"{ours / plain:.2f}× as long", "≤ 6×", verdict(ours <= 6 * plain)


def _sparse_solve(field: Any, pattern: Any, end: float, y0: Any, tolerance: Any) -> Any:
    term, controller = odesolve.ODETerm(field, jacobian_sparsity=pattern), odesolve.PIDController(tolerance, tolerance)
    return odesolve.diffeqsolve(term, odesolve.BDF(), 0, end, None, y0, stepsize_controller=controller)


def brusselator() -> Iterator[Row]:
    from .native import compiled_cvode

    pattern, y0, end = diffusion.brusselator_pattern(), diffusion.BRUSSELATOR_START, diffusion.END

    def with_scipy(tolerance: float) -> Any:
        field, options = functools.partial(diffusion.brusselator, xp=np), {"rtol": tolerance, "atol": tolerance}
        return scipy.integrate.solve_ivp(field, (0, end), y0, "BDF", [end], jac_sparsity=pattern, **options).y[:, -1]

    solves: dict[str, Solve] = {
        "odesolve": jax.jit(lambda tolerance: _sparse_solve(diffusion.brusselator, pattern, end, y0, tolerance).ys[0]),
        "SciPy": with_scipy,
        "CVODE": compiled_cvode(diffusion.brusselator_in_c(), y0, np.zeros(1), end, 1),
    }
    reference = solves["CVODE"](1e-12).copy()

    def score(y: Any) -> float:
        return -np.log10(np.max(abs(y - reference) / (1 + abs(reference))))

    times = race({name: matched(solve, score, (5,), name == "odesolve")[5] for name, solve in solves.items()}, 10)
    yield VERSUS
    yield versus("Brusselator at 5 digits: BDF against SciPy's", times["odesolve"], times["SciPy"], 2)
    ours, cvode = times["odesolve"], times["CVODE"]
    yield "The same, against CVODE with KLU", duration(ours), duration(cvode), f"{cvode / ours:.2f}×", "", ""


def banded() -> Iterator[Row]:
    run = jax.jit(lambda u0: _sparse_solve(diffusion.fisher, "auto", 5, u0, 1e-6))
    starts = [jnp.asarray(diffusion.fisher_start(size)) for size in (2000, 20_000)]
    programs = [run.lower(u0).compile() for u0 in starts]
    coarse, fine = solutions = [program(u0) for program, u0 in zip(programs, starts, strict=True)]
    np.testing.assert_allclose(coarse.ys[0], fine.ys[0].reshape(-1, 10).mean(axis=1), atol=1e-4)
    times = race({str(len(u0)): functools.partial(p, u0) for p, u0 in zip(programs, starts, strict=True)}).values()
    per_step = [time / int(sol.stats["num_steps"]) for time, sol in zip(times, solutions, strict=True)]
    memory = [program.memory_analysis().temp_size_in_bytes / 2**20 for program in programs]  # type: ignore[union-attr]
    yield "Reaction–diffusion with BDF", "2,000 states", "20,000 states", "Growth", "Target", ""
    for name, (small, large), show in (("Time per step", per_step, duration), ("Memory", memory, "{:.2f} MiB".format)):
        yield name, show(small), show(large), f"{large / small:.1f}×", "about 10×", verdict(large < 12 * small)


def stiff_first() -> Iterator[Row]:
    yield VERSUS
    for name in ("hires", "pollu"):
        runs = [("odesolve", f"{name}_{method}") for method in STIFF_METHODS]
        theirs, *ours = first_calls([("diffrax", f"{name}_Kvaerno5"), *runs])
        for method, time in zip(STIFF_METHODS, ours, strict=True):
            yield versus(f"First call: `{name}` with {method}", time, theirs, 1)
