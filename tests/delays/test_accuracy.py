import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.common import FAMILIES, METHODS, STIFF_METHODS, close, each, name_of, paired, reached, solve
from tests.delays.equations import PUBLISHED, feedback, feedback_solution

slow = pytest.mark.slow
TS = np.linspace(0, 3.3, 12)


def with_explicit_part(solver, term):
    is_additive = isinstance(getattr(solver, "tableau", None), ode.MultiButcherTableau)
    return ode.MultiTerm(ode.ODETerm(lambda t, y, args: 0.0), term) if is_additive else term


@jax.jit
def saved_feedback(*parameters):
    solution = feedback(*parameters, saveat=ode.SaveAt(ts=TS))
    return solution.ys, solution.stats


@pytest.mark.xla
@pytest.mark.parametrize("delay", [1.0, 0.7, 0.11, 5.0])
@pytest.mark.parametrize("y0", [1.0, -2.0])
def test_the_method_of_steps(delay, y0):
    close(saved_feedback(1.3, delay, 1.0, y0)[0][1:], feedback_solution(1.3, delay, 1.0, y0, TS[1:]))


@pytest.mark.parametrize("delay", [1e-3, 1e-9, 0.0])
def test_a_delay_far_below_the_step(delay):
    """The solution is a multiple of exp(λt), where λ = −exp(−λ delay), once the start has faded."""
    ys, stats = saved_feedback(1.0, delay, 1.0, 1.0)
    growth = -1.0
    for _ in range(20):
        growth = -np.exp(-growth * delay)
    close(ys[2:] / ys[1:-1], np.exp(growth * TS[1]))
    assert stats["num_steps"] < 100


def test_steps_end_where_a_discontinuity_comes_back():
    term = ode.DelayTerm(lambda t, y, past, _: -past[0] * jnp.cos(past[1]), [1.0, np.sqrt(2)], lambda t, _: 1.0)
    ends = reached(solve(term, 0, 9, 2.0, controller=ode.PIDController(1e-4, 1e-4), saveat=ode.SaveAt(steps=True)))
    for i, j in np.ndindex(5, 5):
        assert not 0 < i + j < 5 or np.min(abs(ends - i - j * np.sqrt(2))) < 1e-13


@pytest.mark.native
@paired(quick=4, solver=[*[ode.Tsit5()] * 4, *FAMILIES[1:], ode.Bosh3(), ode.Vern9()], name=PUBLISHED)
def test_published_problems(solver, name):
    term, t0, t1, solution = PUBLISHED[name]
    ts, controller = np.linspace(t0, t1, 23), ode.PIDController(1e-8, 1e-8)
    options = {"solver": solver, "controller": controller, "saveat": ode.SaveAt(ts=ts), "max_steps": 20_000}
    close(solve(with_explicit_part(solver, term), t0, t1, solution(ts)[0], **options).ys, solution(ts), 1e-5)


@each(*FAMILIES[1:], quick=["Rodas5P", "BDF"])
def test_a_stiff_equation_takes_long_steps(solver):
    def field(t, y, past, _):
        return -1e6 * (y - jnp.sin(t)) + jnp.cos(t) + past[0] - jnp.sin(t - 1)

    term, ts = with_explicit_part(solver, ode.DelayTerm(field, [1.0], lambda t, _: jnp.sin(t))), np.linspace(0, 10, 31)
    solution = solve(
        term, 0, 10, 0.0, solver=solver, controller=ode.PIDController(1e-6, 1e-6), saveat=ode.SaveAt(ts=ts)
    )
    close(solution.ys, np.sin(ts), 2e-5)
    assert solution.stats["num_steps"] < 1000


@pytest.mark.parametrize(
    ("solver", "order"),
    [
        pytest.param(x, p, marks=() if name_of(x) in ("Bosh3", "Radau5") else slow)
        for x, p, _ in METHODS + STIFF_METHODS
    ],
    ids=lambda x: name_of(x) or "",
)
def test_orders(solver, order):
    """The solution is an exponential. Of the delays that are longer than a step, one is at times a multiple of it."""
    # DOP853's error in a growing solution changes sign near ten steps, which hides its order until rounding does.
    scale = 1.0 if order < 6 else -3.0 if isinstance(solver, ode.DOP853) else 3.0

    @jax.jit
    def error(h, delay):
        def field(t, y, past, _):
            return scale * jnp.exp(scale * delay) * past[0] + 2 * abs(scale) * (jnp.exp(scale * t) - y)

        term = ode.DelayTerm(field, delay[None], lambda t, _: jnp.exp(scale * t))
        options = {"solver": solver, "dt0": h, "controller": ode.ConstantStepSize()}
        return solve(with_explicit_part(solver, term), 0, 2, 1.0, **options).ys[0] / jnp.exp(2 * scale) - 1

    if isinstance(getattr(solver, "root_finder", None), ode.VeryChord):
        solver = type(solver)(root_finder=ode.VeryChord(1e-13, 1e-13), root_find_max_steps=50)
    counts = np.array([7, 8, 10, 13, 16, 19, 23, 29]) * (1 if order > 5 else 2 if order > 3 else 8)
    for delays in (np.linspace(0.55, 0.95, 17), np.linspace(0.001, 0.004, 3)):
        errors = [np.linalg.norm([error(2 / n, delay) for delay in delays]) for n in counts]
        assert -np.polyfit(np.log(counts), np.log(errors), 1)[0] > order - 0.4, errors


@slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_mackey_glass_against_the_method_of_steps_in_scipy(dtype):
    from scipy.integrate import solve_ivp

    def rate(y, past):
        return 0.2 * past / (1 + past**10) - 0.1 * y

    pieces = [lambda t: np.array([0.5])]
    for k in range(10):
        field = lambda t, y, before=pieces[-1]: rate(y, before(t - 14))  # noqa: E731
        span = 14 * k, 14 * k + 14
        pieces.append(solve_ivp(field, span, pieces[-1](span[0]), "DOP853", None, True, rtol=1e-11, atol=1e-11).sol)
    term, tolerance = ode.DelayTerm(lambda t, y, past, _: rate(y, past[0]), [14], lambda t, _: 0.5), 1e-5
    with jax.enable_x64(dtype == np.float64):
        ys = solve(term, 0, 140, 0.5, controller=ode.PIDController(tolerance, tolerance)).ys
    assert ys.dtype == dtype
    close(ys, pieces[-1](140), 1e-3)
