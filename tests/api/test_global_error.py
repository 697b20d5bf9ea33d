import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optimistix as optx
import pytest

import odesolve as ode
from benchmarks.published import PROBLEMS
from tests.common import close, decay, solve, spiral, spiral_solution
from tests.delays.equations import PUBLISHED

slow = pytest.mark.slow
LOOSE, START, TS = ode.PIDController(1e-5, 1e-5), np.array([1.0, 0.0]), np.linspace(0.5, 3, 6)
ROOT = optx.Newton(1e-12, 1e-12)


def is_near(estimate, error, share=0.35):
    assert np.linalg.norm(estimate - error) < share * np.linalg.norm(error), (estimate, error)


def kepler(t, y, args=None):
    return jnp.concatenate([y[2:], -y[:2] / jnp.linalg.norm(y[:2]) ** 3])


@pytest.mark.xla
def test_the_estimate_leaves_the_solve_as_it_was():
    options = {"controller": LOOSE, "saveat": ode.SaveAt(ts=TS)}
    solution, plain = (solve(spiral, 0, 3, START, estimate_error=x, **options) for x in (True, False))
    is_near(solution.ys_error, solution.ys - spiral_solution(TS))
    np.testing.assert_array_equal(solution.ys, plain.ys)
    assert solution.stats.pop("estimate_result") == ode.RESULTS.successful
    assert solution.stats == plain.stats
    ax = solution.plot()
    edges = ax.collections[1].get_paths()[0].vertices
    close(np.ptp(edges[edges[:, 0] == 3, 1]), 2 * abs(solution.ys_error[-1, 1]), 1e-6, 0)
    plt.close(ax.figure)


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"controller": LOOSE},
        {"controller": ode.ConstantStepSize(), "dt0": 0.01, "solver": ode.Heun()},
        {"controller": ode.StepTo(np.linspace(0, 3, 200)), "solver": ode.Bosh3()},
        {"controller": ode.PIDController(1e-2, 1e-2, dtmax=0.05)},
        {"controller": ode.PIDController(1e-2, 1e-2, jump_ts=np.linspace(0, 3, 60))},
        {
            "controller": ode.PIDController(1e-2, 1e-2),
            "impulses": ode.Impulses(np.linspace(0, 3, 60), lambda i, t, y, _: y),
        },
        {"controller": LOOSE, "solver": ode.BDF()},
    ],
    ids=["adaptive", "constant", "StepTo", "dtmax", "jump_ts", "impulses", "BDF"],
)
def test_at_every_step_however_it_was_chosen(options):
    solution = solve(spiral, 0, 3, START, saveat=ode.SaveAt(t0=True, steps=True), estimate_error=True, **options)
    assert np.isinf(solution.ys_error[-1]).all()
    solution = solution.trimmed()
    is_near(solution.ys_error, solution.ys - spiral_solution(solution.ts))


@slow
def test_backwards_with_subs_and_functions():
    subs = [ode.SubSaveAt(steps=3, t1=True), ode.SubSaveAt(ts=[2, 1], fn=lambda t, y, _: {"x": y[0], "up": y[1] > 0})]
    options = {"controller": LOOSE, "saveat": ode.SaveAt(subs=subs), "estimate_error": True}
    solution = solve(spiral, 3, 0, spiral_solution(3.0), **options).trimmed()
    is_near(solution.ys_error[0], solution.ys[0] - spiral_solution(solution.ts[0]))
    is_near(solution.ys_error[1]["x"], solution.ys[1]["x"] - spiral_solution(solution.ts[1])[:, 0])
    assert not solution.ys_error[1]["up"].any()


@slow
@pytest.mark.parametrize("saved", [{"t1": True}, {"steps": True}, {"ts": TS, "t1": True}], ids=str)
def test_the_state_at_an_event(saved):
    event = ode.Event(lambda t, y, args, **_: y[0], ROOT, True)
    solution = solve(
        spiral, 0, 3, START, controller=LOOSE, event=event, saveat=ode.SaveAt(**saved), estimate_error=True
    )
    solution = solution.trimmed()
    is_near(solution.ys_error[-1], solution.ys[-1] - np.array([0, -1]))
    assert np.isfinite(solution.ys_error).all()


@pytest.mark.parametrize("mode", [jax.jacrev, pytest.param(jax.jacfwd, marks=slow)])
def test_its_derivative_is_the_error_of_the_derivative(mode):
    def run(w):
        field = lambda t, y, w: w * jnp.stack([-y[1], y[0]])  # noqa: E731
        solution = solve(field, 0, 20, START, w, controller=LOOSE, estimate_error=True)
        return solution.ys[0] - jnp.stack([jnp.cos(20 * w), jnp.sin(20 * w)]), solution.ys_error[0]

    errors, estimates = jax.vmap(mode(run))(np.array([1.0, 2.0]))
    is_near(estimates, errors)


@slow
def test_a_delay_equation():
    term, t0, t1, exact = PUBLISHED["logarithm"]
    solution = solve(term, t0, t1, 1.0, controller=LOOSE, estimate_error=True)
    is_near(solution.ys_error, solution.ys - exact(solution.ts), 0.6)


@slow
def test_the_published_problems():
    ratios = []
    for problem in PROBLEMS.values():
        term = ode.ODETerm(problem.f, mass_matrix=problem.mass_matrix)
        for solver in (ode.Rodas5P(), ode.BDF()) if problem.stiff else (ode.Tsit5(), ode.Dopri8()):
            for rtol in 10.0 ** -np.arange(4, 9):
                controller = ode.PIDController(np.array(rtol), np.array(rtol * problem.atol_over_rtol))
                options = {"solver": solver, "controller": controller, "max_steps": 20_000, "estimate_error": True}
                solution = solve(term, problem.t0, problem.t1, problem.y0, problem.args, **options)
                ratios.append(np.linalg.norm(solution.ys_error) / np.linalg.norm(solution.ys - problem.reference))
    assert np.mean(abs(np.log(ratios)) < np.log(3)) >= 0.9


def test_ten_kepler_orbits_at_the_defaults():
    y0 = np.array([0.4, 0, 0, 2])
    result = ode.solve_ivp(kepler, (0, 20 * np.pi), y0, estimate_error=True)
    assert result.success
    assert result.y_error.shape == result.y.shape
    assert np.linalg.norm(result.y[:, -1] - y0) > 1
    assert np.linalg.norm(result.y_error[:, -1]) > 0.3
    assert "y_error" not in ode.solve_ivp(kepler, (0, 1), y0)


@slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_solve_ivp_at_given_times(wrap):
    result = wrap(
        lambda y0: ode.solve_ivp(spiral, (0, 3), y0, t_eval=TS, args=(None,), rtol=1e-5, estimate_error=True)
    )(START)
    is_near(result.y_error, result.y - spiral_solution(TS).T)


@slow
def test_solve_ivp_up_to_an_event():
    def crossing(t, y, _):
        return y[0]

    crossing.terminal = 2
    result = ode.solve_ivp(spiral, (0, 3), START, events=crossing, args=(None,), rtol=1e-5, estimate_error=True)
    is_near(result.y_error[:, :-1], (result.y - spiral_solution(result.t).T)[:, :-1])
    is_near(result.y_error[:, -1], result.y[:, -1] - np.array([0, -1]))


@slow
def test_an_answer_beyond_a_pole_has_an_infinite_error():
    options = {"solver": ode.Euler(), "controller": ode.ConstantStepSize(), "dt0": 0.25, "estimate_error": True}
    solution = solve(lambda t, y, args: y**2, 0, 3, 1.0, **options)
    assert np.isfinite(solution.ys)
    assert solution.ys_error == np.inf
    assert solution.stats["estimate_result"] == ode.RESULTS.nonfinite


@slow
def test_in_single_precision_near_its_limit():
    with jax.enable_x64(False):
        solution = solve(spiral, 0, 3, START, controller=ode.PIDController(1e-6, 1e-6), estimate_error=True)
    assert 0 < np.linalg.norm(solution.ys_error) < 1e-3


def test_what_has_no_estimate_is_refused():
    noise = ode.ControlTerm(lambda t, y, args: 1.0, ode.VirtualBrownianTree(0, 1, 1e-3, (), jax.random.key(0)))
    fixed = {"solver": ode.Euler(), "controller": ode.ConstantStepSize(), "dt0": 0.1}
    for field, options, words in [
        (decay, {"saveat": ode.SaveAt(dense=True)}, "no times"),
        (noise, fixed, "SDE"),
        (decay, {"estimate_error": "yes"}, "`estimate_error`"),
    ]:
        with pytest.raises(ValueError, match=words):
            solve(field, 0, 1, 1.0, 1.0, **{"estimate_error": True} | options)
