"""Reaction networks and PDEs, beside CVODE and CVODES. odesolve is told nothing about their sparsity.

A peer may take a minute, so it runs at one tolerance and sets the digits. The other side then has to match them.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
import scipy.sparse
import scipy.sparse.linalg

import odesolve

from . import diffusion, sundials
from .kinetics import ATOL_OVER_RTOL, Kind, Network, network
from .stiff import Call, Solve, matched
from .sundials import Algebra
from .timing import Row, costing, growth, race, versus

Score = Callable[[Any], float]
"""From an answer to its correct digits."""

_RTOL, _PDE_RTOL = 1e-6, 1e-8
_DEFAULT_RTOL = 1e-5  # Looser, as Rodas5P gives more digits at a tolerance than BDF does.
_FINER = 1e-3  # The tolerance of a reference, over that of what it judges.
_LONG = 3.0  # A call of so many seconds is timed once.

# Each kind of linear algebra that is left out takes over twice as long as the best.
_NETWORKS: dict[tuple[int, Kind], tuple[Algebra, ...]] = {
    (100, "random"): ("KLU", "LAPACK", "dense"),
    (100, "local"): ("KLU", "LAPACK", "dense"),
    (300, "random"): ("LAPACK", "KLU"),
    (300, "local"): ("KLU",),
    (1000, "random"): ("LAPACK",),
    (1000, "local"): ("KLU",),
}


class _Trial(NamedTuple):
    call: Call
    rtol: float
    digits: float
    seconds: float


def _trial(solve: Solve, score: Score, rtol: float) -> _Trial:
    start = time.perf_counter()
    answer = jax.block_until_ready(solve(rtol))
    seconds = time.perf_counter() - start
    return _Trial(functools.partial(solve, rtol), rtol, np.nan_to_num(score(np.asarray(answer)), nan=-np.inf), seconds)


def _compiled_trial(solve: Solve, score: Score, rtol: float) -> _Trial:
    jax.block_until_ready(solve(rtol))
    return _trial(solve, score, rtol)


def _unscored(answer: Any) -> float:
    return np.nan


def _matching(solve: Solve, score: Score, bar: _Trial) -> _Trial:
    """The search starts near the answer, at a digit for each decade from a first trial, which also compiles."""
    spare = np.clip(_trial(solve, score, bar.rtol).digits - bar.digits, -4, 2)
    tried = np.minimum(bar.rtol * 10 ** (spare + 0.25 - np.arange(0, 3, 0.25)), 1e-2)
    trial = functools.cache(functools.partial(_trial, solve, score))
    if (found := matched(trial, lambda x: x.digits, bar.digits, False, tried, more=1)) is None:
        raise SystemExit(f"No tolerance down to {tried[-1]:.0e} gives {bar.digits:.1f} digits.")
    return found()


def _seconds(*trials: _Trial) -> list[float]:
    if max(trial.seconds for trial in trials) > _LONG:
        return [trial.seconds for trial in trials]
    return list(race({str(i): trial.call for i, trial in enumerate(trials)}, 2, 2).values())


def _bar(peers: list[Solve], score: Score, rtol: float) -> _Trial:
    """The fastest of the peers."""
    trials = [_trial(solve, score, rtol) for solve in peers]
    if (fewest := min(trial.digits for trial in trials)) < 2:
        raise SystemExit(f"A peer agrees with the reference to only {fewest:.1f} digits.")
    return trials[np.argmin(_seconds(*trials)) if len(trials) > 1 else 0]


def _against(work: str, ours: _Trial, bar: _Trial, target: float | None = None) -> Row:
    row = versus(work, *_seconds(ours, bar), target)
    return row._replace(figure=f"{row.figure}, at {bar.digits:.1f} digits")


def _digits_of_states(reference: np.ndarray, floor: float) -> Score:
    reference = reference.copy()
    return lambda ys: -np.log10(np.max(abs(ys - reference) / (floor + abs(reference))))


def _digits_of_gradient(reference: np.ndarray, rates: np.ndarray) -> Score:
    """In the logarithms of the rates, so that those of every size count."""
    return lambda found: -np.log10(np.linalg.norm(rates * (found - reference)) / np.linalg.norm(rates * reference))


def _brusselator_solve(y0: Any, rtol: Any) -> Any:
    term, controller = odesolve.ODETerm(diffusion.brusselator), odesolve.PIDController(rtol, rtol)
    end = diffusion.BRUSSELATOR_END
    return odesolve.diffeqsolve(term, odesolve.BDF(), 0, end, None, y0, stepsize_controller=controller)


def _brusselator_cvode(side: int) -> Solve:
    header, y0 = diffusion.brusselator_in_c(side), diffusion.brusselator_start(side)
    return sundials.compiled_cvode(header, y0, np.zeros(1), [diffusion.BRUSSELATOR_END], 1)


def _network_solve(model: Network, rates: Any, rtol: Any) -> Any:
    controller = odesolve.PIDController(rtol, rtol * ATOL_OVER_RTOL)
    options = {"saveat": odesolve.SaveAt(ts=model.ts), "stepsize_controller": controller, "max_steps": 50_000}
    term = odesolve.ODETerm(model.f)
    return odesolve.diffeqsolve(term, odesolve.BDF(), 0, model.end, None, model.y0, rates, **options).ys


def _loss_and_gradient(model: Network) -> tuple[Solve, Solve]:
    def loss(rates: Any, rtol: Any) -> Any:
        return model.loss(_network_solve(model, rates, rtol))

    rates = jnp.asarray(model.rates)
    return functools.partial(jax.jit(loss), rates), functools.partial(jax.jit(jax.grad(loss)), rates)


def _network_cvode(model: Network, algebra: Algebra, rates: np.ndarray) -> Solve:
    return sundials.compiled_cvode(sundials.network_in_c(model, algebra), model.y0, rates, model.ts, ATOL_OVER_RTOL)


def _network_cvodes(model: Network, algebra: Algebra) -> Solve:
    header = sundials.network_in_c(model, algebra)
    return sundials.compiled_adjoint(header, model.y0, model.rates, model.ts, ATOL_OVER_RTOL)


class _Script(NamedTuple):
    """A problem as a SciPy program states it, with a field in NumPy."""

    field: Callable[..., Any]
    y0: np.ndarray
    ts: Any
    atol_over_rtol: float
    args: tuple[Any, ...] = ()

    def solver(self, lib: Any = odesolve, **options: Any) -> Solve:
        field, span = functools.partial(self.field, xp=np), (0, self.ts[-1])

        def solve(rtol: float) -> np.ndarray:
            tolerances = {"rtol": rtol, "atol": rtol * self.atol_over_rtol}
            result = lib.solve_ivp(field, span, self.y0, t_eval=self.ts, args=self.args, **tolerances, **options)
            return result.y.T if result.success else np.full((len(self.ts), len(self.y0)), np.nan)

        return solve


def _brusselator_script(side: int) -> _Script:
    return _Script(diffusion.brusselator, diffusion.brusselator_start(side), [diffusion.BRUSSELATOR_END], 1)


def _brusselator(side: int, with_scipy: bool) -> Iterator[Row]:
    cvode, y0 = _brusselator_cvode(side), jnp.asarray(diffusion.brusselator_start(side))
    solve = functools.partial(jax.jit(lambda y0, rtol: _brusselator_solve(y0, rtol).ys), y0)
    score, name = _digits_of_states(cvode(_FINER * _PDE_RTOL), 1), f"Brusselator, {side} × {side}"
    bar = _bar([cvode], score, _PDE_RTOL)
    yield _against(f"{name}: BDF against CVODE with KLU", _matching(solve, score, bar), bar, 1.3)
    if with_scipy:
        options = {"method": "BDF", "jac_sparsity": diffusion.brusselator_pattern(side)}
        bar = _bar([_brusselator_script(side).solver(scipy.integrate, **options)], score, _PDE_RTOL)
        yield _against(f"{name}: BDF against SciPy's", _matching(solve, score, bar), bar, 2)


def _network(name: str, model: Network, algebras: tuple[Algebra, ...]) -> Row:
    peers = [_network_cvode(model, algebra, model.rates) for algebra in algebras]
    score = _digits_of_states(peers[0](_FINER * _RTOL), ATOL_OVER_RTOL)
    solve = functools.partial(jax.jit(functools.partial(_network_solve, model)), jnp.asarray(model.rates))
    bar = _bar(peers, score, _RTOL)
    return _against(f"{name}: BDF against the fastest CVODE", _matching(solve, score, bar), bar, 1.5)


def _networks() -> Iterator[tuple[str, Network, tuple[Algebra, ...]]]:
    for (species, kind), algebras in _NETWORKS.items():
        yield f"A {kind} network of {species:,} species", network(species, kind), algebras


def solves() -> Iterator[Row]:
    yield from _brusselator(32, with_scipy=True)
    yield from _brusselator(64, with_scipy=False)
    for case in _networks():
        yield _network(*case)


def _check_by_differences(model: Network, algebra: Algebra, gradient: np.ndarray) -> None:
    step = 1e-4 * model.rates * np.cos(np.arange(len(model.rates)))
    above, below = (model.loss(_network_cvode(model, algebra, model.rates + x)(1e-11)) for x in (step, -step))
    np.testing.assert_allclose(gradient @ step, (above - below) / 2, rtol=1e-3)


def _gradient(name: str, model: Network, algebras: tuple[Algebra, ...]) -> Iterator[Row]:
    """The reference is our own. CVODES must agree with it, and so must differences of CVODE where they are cheap."""
    solve, gradient = _loss_and_gradient(model)
    reference = np.asarray(gradient(_FINER * _RTOL))
    if "KLU" in algebras:
        _check_by_differences(model, algebras[0], reference)
    score = _digits_of_gradient(reference, model.rates)
    bar = _bar([_network_cvodes(model, algebra) for algebra in algebras], score, _RTOL)
    ours = _matching(gradient, score, bar)
    plain = _compiled_trial(solve, _unscored, ours.rtol)
    yield costing(f"{name}: the gradient against its solve", *_seconds(ours, plain), 6)
    yield _against(f"{name}: the gradient against CVODES' adjoint", ours, bar, 1)


def gradients() -> Iterator[Row]:
    for case in _networks():
        yield from _gradient(*case)


def _default(name: str, script: _Script, score: Score, rtol: float, methods: dict[str, Any]) -> Row:
    bar = _compiled_trial(script.solver(), score, rtol)
    others = [_matching(script.solver(method=method), score, bar) for method in methods.values()]
    ours, *theirs = _seconds(bar, *others)
    row = costing(f"{name}: the default method against our best", ours, min(theirs), 2)
    return row._replace(figure=f"{row.figure} as {list(methods)[np.argmin(theirs)]}")


def _gray_scott(side: int, methods: dict[str, Any]) -> Iterator[Row]:
    """At `solve_ivp`'s default tolerances."""
    script = _Script(diffusion.gray_scott, diffusion.gray_scott_start(side), [diffusion.GRAY_SCOTT_END], 1e-3)
    scipys, name = script.solver(scipy.integrate), f"Gray–Scott, {side} × {side}"
    score = _digits_of_states(scipys(1e-9), 1)
    yield _default(name, script, score, 1e-3, methods)
    bar = _bar([scipys], score, 1e-3)
    yield _against(f"{name}: the default method against SciPy's", _matching(script.solver(), score, bar), bar)


def _default_on_network(species: int, kind: Kind, methods: dict[str, Any]) -> Row:
    model = network(species, kind)
    script = _Script(model.f, model.y0, model.ts, ATOL_OVER_RTOL, (model.rates,))
    score = _digits_of_states(_network_cvode(model, "KLU", model.rates)(1e-11), ATOL_OVER_RTOL)
    return _default(f"A {kind} network of {species} species", script, score, _DEFAULT_RTOL, methods)


def default(side: int = 32, species: int = 300) -> Iterator[Row]:
    stiff = {"BDF": "BDF", "Rodas5P": odesolve.Rodas5P()}
    score = _digits_of_states(_brusselator_cvode(side)(_FINER * _PDE_RTOL), 1)
    yield _default(f"Brusselator, {side} × {side}", _brusselator_script(side), score, _DEFAULT_RTOL, stiff)
    yield _default_on_network(species, "random", stiff)
    yield _default_on_network(species, "local", stiff)
    yield from _gray_scott(side, stiff | {"RK45": "RK45", "Tsit5": odesolve.Tsit5()})


def _fill(side: int) -> int:
    """The entries of SuperLU's factors. A dominant diagonal keeps pivoting from adding to them."""
    pattern = diffusion.brusselator_pattern(side).sign()
    matrix = scipy.sparse.csc_matrix(pattern + 10 * scipy.sparse.identity(pattern.shape[0]))
    factors = scipy.sparse.linalg.splu(matrix, permc_spec="MMD_AT_PLUS_A")
    return factors.L.nnz + factors.U.nnz


def _step_and_memory(side: int) -> tuple[float, float]:
    y0 = jnp.asarray(diffusion.brusselator_start(side))
    program = jax.jit(lambda y0: _brusselator_solve(y0, _RTOL).stats["num_steps"]).lower(y0).compile()
    steps, (seconds,) = int(program(y0)), _seconds(_trial(lambda _: program(y0), _unscored, _RTOL))
    return seconds / steps, program.memory_analysis().temp_size_in_bytes / 2**20  # type: ignore[union-attr]


def scaling(sides: tuple[int, int] = (32, 102)) -> Iterator[Row]:
    name, (small, large) = "Brusselator, from side {} to {}".format(*sides), map(_fill, sides)
    yield Row(f"{name}: the entries of SuperLU's factors", growth("", small, large, "{:,}".format).figure)
    steps, memory = zip(*map(_step_and_memory, sides), strict=True)
    yield growth(f"{name}: the time of a BDF step", *steps, about=large / small)
    yield growth(f"{name}: the memory of the solve", *memory, "{:.1f} MiB".format, about=large / small)
