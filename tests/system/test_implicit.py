"""Residuals, and mass matrices that vary."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg

import odesolve as ode
from benchmarks.constrained import NAND, correct_digits, pendulum_at
from tests.common import close, each, paired, solve

slow = pytest.mark.slow
ENDS = ode.SaveAt(t0=True, t1=True)


@paired(solver=[ode.BDF(), ode.Radau5(), ode.Rodas5P()], mode=[jax.jacfwd, jax.jacrev])
def test_a_mass_that_depends_on_time_state_and_args(solver, mode):
    """(k + t) y₀ y₀′ = 1, and y₁ = y₀²."""
    term = ode.ODETerm(lambda t, y, k: [1, y[1] - y[0] ** 2], mass_matrix=lambda t, y, k: [(k + t) * y[0], 0])

    def saved(p):
        return solve(term, 0, 2, jnp.stack([p[0], 0]), p[1], solver=solver, saveat=ode.SaveAt(ts=[0, 0.7, 2])).ys

    def exact(p):
        square = p[0] ** 2 + 2 * jnp.log1p(np.array([0, 0.7, 2]) / p[1])
        return jnp.stack([jnp.sqrt(square), square], 1)

    p = np.array([1.5, 0.4])
    close(mode(lambda p: saved(p) ** 2)(p), mode(lambda p: exact(p) ** 2)(p), 1e-6)


@each(ode.BDF(), ode.Radau5())
def test_the_nand_gate(solver):
    y = solve(NAND.term, 0, NAND.t1, NAND.y0, NAND.args, solver=solver, max_steps=10**4).ys[0]
    assert correct_digits(NAND, y) > 7.5


def test_a_guess_chooses_among_the_roots_in_the_rate():
    def final(guess):
        term = ode.ResidualTerm(lambda t, y, yp, _: yp**2 - y, yp0=guess)
        return solve(term, 0, 1, 4.0, solver=ode.BDF()).ys[0]

    close(jax.vmap(final)(np.array([3.0, -0.1, 0.0])), [2.5**2, 1.5**2, 2.5**2])


@paired(quick=0, size=[3, 4, 60], seed=range(4), solver=[ode.BDF(), ode.Radau5()])
def test_a_random_singular_mass_in_args_agrees_with_its_semi_explicit_form(size, seed, solver):
    """With M = L diag(I, 0) R, the start keeps the first entries of R y."""
    random, rank = np.random.default_rng(seed), 2 * size // 3
    left, right = (scipy.linalg.qr(random.normal(size=(size, size)))[0] for _ in range(2))
    matrix, y0 = 0.3 * random.normal(size=(size, size)) / size**0.5 - np.eye(size), random.normal(size=size)

    def saved(k):
        term = ode.ResidualTerm(lambda t, y, yp, mass: mass @ yp - left @ matrix @ right @ y)
        return solve(term, 0, 1, y0, k * left[:, :rank] @ right[:rank], solver=solver, saveat=ENDS).ys

    def exact(k):
        whole = np.r_[np.eye(rank), -np.linalg.solve(matrix[rank:, rank:], matrix[rank:, :rank])]
        flows = jnp.stack([np.eye(rank), jax.scipy.linalg.expm(matrix[:rank] @ whole / k)])
        return flows @ (right @ y0)[:rank] @ whole.T @ right

    close(jax.jvp(saved, (2.0,), (1.0,)), jax.jvp(exact, (2.0,), (1.0,)), 1e-6)


@slow
def test_a_sparse_residual_whose_boundary_rows_are_masked_in_args():
    x, inside = np.linspace(0, 1, 301), np.pad(np.ones(299), 1)

    def residual(t, u, rate, args):
        k, mask = args
        return mask * rate - jnp.concatenate([u[:1], k * 300**2 * jnp.diff(u, 2), u[-1:]])

    def middle(k):
        y0 = np.sin(np.pi * x) + 1 - inside
        return solve(ode.ResidualTerm(residual), 0, 0.1, y0, (k, inside), solver=ode.BDF()).ys[0, 150]

    exact = jax.value_and_grad(lambda k: jnp.exp(-0.1 * k * (600 * np.sin(np.pi / 600)) ** 2))
    close(jax.value_and_grad(middle)(1.0), exact(1.0), 1e-6)


class Counting(ode.PIDController):
    def adapt_step_size(self, t0, t1, y0, *others):
        assert set(y0) == {"a", "b"}
        return super().adapt_step_size(t0, t1, y0, *others)


@paired(quick=0, kind=[ode.PIDController, Counting])
def test_the_options_of_a_solve_see_only_the_users_state(kind):
    term = ode.ResidualTerm(lambda t, y, yp, k: {"a": k * yp["a"] + y["a"], "b": k * yp["b"] - 1j * y["b"]})
    sol = solve(
        term, 0, 3, {"a": np.ones(2), "b": 1 + 0j}, np.array(2.0), solver=ode.Radau5(),
        controller=kind(1e-9, {"a": 1e-9, "b": 1e-10}), nonnegative={"a": True, "b": False},
        saveat=ode.SaveAt(t1=True, fn=lambda t, y, k: y["a"][0], dense=True, integrand=lambda t, y, k: y["b"]),
        impulses=ode.Impulses([1.0], lambda i, t, y, k: y | {"a": 3 * y["a"]}),
    )  # fmt: skip
    sol = pickle.loads(pickle.dumps(sol))
    close([sol.ys[0], sol.integrals[0]], [3 * np.exp(-1.5), -2j * (np.exp(1.5j) - 1)])
    close([sol.evaluate(2.0)["b"], sol.derivative(2.0)["a"][1]], [np.exp(1j), -1.5 * np.exp(-1)], 1e-6)
    assert not sol.stats["went_negative"]["a"].any()


@slow
def test_a_spike_in_a_table_is_not_stepped_over():
    ts, values = np.arange(2000.0), 1e-9 * (np.arange(2000) == 1234)
    term = ode.ResidualTerm(lambda t, y, yp, c: c * (1 + y) * yp - jnp.interp(t, ts, values))
    close(solve(term, 0, 1999, 0.0, np.array(1e-9), solver=ode.BDF()).ys[0], 3**0.5 - 1, 1e-6)


def _mass(t, y, m):
    mass = np.eye(5)
    mass[2, 2] = mass[3, 3] = m
    mass[4, 4] = 0
    return mass


def _pendulum(t, y, m):
    x, z, u, w, force = y
    return [u, w, -force * x, -force * z - m * 9.81, x**2 + z**2 - 1]


@paired(mass=[_mass, np.diag([1.0, 1, 2, 2, 0])], transform=[lambda fn: fn, jax.jit, jax.jit, lambda fn: fn])
def test_solve_ivp_finds_the_index(mass, transform):
    def results(y0):
        options = {
            "mass_matrix": mass,
            "rtol": 1e-9,
            "atol": 1e-9,
            "events": lambda t, y, m: y[0],
            "dense_output": True,
        }
        found = ode.solve_ivp(_pendulum, (0, 1), y0, t_eval=[0, 1], args=(2.0,), **options)
        return found.y.T, found.sol(0.3), found.y_events[0][0]

    ends, between, bottom = transform(results)(np.array([1.0, 0, 0, 0, 9]))
    close([*ends, between], pendulum_at([0, 1, 0.3]) * [1, 1, 1, 1, 2], 1e-6)
    close(bottom, [0, -1, -np.sqrt(2 * 9.81), 0, 6 * 9.81], 1e-6)


@slow
def test_solve_ivp_with_a_mass_that_is_called_back():
    def mass(t, y):
        return [[scipy.integrate.quad(np.exp, -np.inf, y[0])[0]]]

    with pytest.warns(Warning, match="`mass_matrix`"):
        found = ode.solve_ivp(lambda t, y: 1, (0, 2), [0.0], mass_matrix=mass, rtol=1e-8, atol=1e-8)
    close(found.y[0, -1], np.log(3), 1e-6)


@pytest.mark.parametrize(
    ("term", "options", "named"),
    [
        (ode.ResidualTerm(lambda t, y, yp, _: yp[0]), {}, "each of the 2 components"),
        (ode.ResidualTerm(lambda t, y, yp, _: None), {}, "`return`"),
        (ode.ResidualTerm(lambda t, y, yp, _: yp**3, yp0=np.ones(3)), {}, "`yp0`"),
        (ode.ResidualTerm(lambda t, y, yp, _: yp), {"solver": ode.Tsit5()}, "`ResidualTerm`.*Radau5"),
        (ode.ResidualTerm(lambda t, y, yp, _: yp), {"adjoint": ode.BacksolveAdjoint()}, "`ResidualTerm`"),
        (ode.MultiTerm(ode.ResidualTerm(lambda t, y, yp, _: yp), ode.ODETerm(lambda *_: 0)), {}, "stand alone"),
        (ode.ODETerm(lambda *_: 0, mass_matrix=lambda *_: np.eye(3)), {}, r"`mass_matrix` must return.*\(2, 2\)"),
    ],
)
def test_bad_input_is_named(term, options, named):
    with pytest.raises(ValueError, match=named):
        solve(term, 0, 1, np.ones(2), **{"solver": ode.BDF()} | options)


@slow
@pytest.mark.parametrize(
    ("residual", "mode"),
    [
        (lambda t, y, yp, a: [yp[0] - yp[1] - y[2], (1 + 3 * y[1] ** 2) * yp[1] - y[2], y[0] - a * (t > 1)], jax.grad),
        (
            lambda t, y, yp, a: [yp[0] - yp[1] - y[2], yp[1] - y[2] / (1 + 3 * y[1] ** 2), y[0] - a * (t > 1)],
            jax.jacfwd,
        ),
        (lambda t, y, yp, a: [(d := yp[0] - (2 + 3 * y[1] ** 2) * yp[1]), d + y[0] - a * (t > 1), y[2]], jax.grad),
    ],
    ids=["charge", "voltage", "a null space that turns"],
)
def test_a_jump_keeps_the_charge_of_a_nonlinear_capacitor(residual, mode):
    """2v + v³ is the source's voltage."""

    def middle(a):
        return (solve(ode.ResidualTerm(residual), 0, 2, np.zeros(3), a, solver=ode.BDF()).ys[0, 1],) * 2

    close(mode(middle, has_aux=True)(12.0), (1 / 14, 2), 1e-7)


def test_femtofarads_are_not_taken_for_a_singular_matrix():
    def circuit(t, y, yp, c):
        return [c * (yp[0] - yp[1]) - y[2], 3 * c * yp[1] + y[1] / 1e3 - y[2], y[0] - 8.0 * (t > 1e3 * c)]

    close(solve(ode.ResidualTerm(circuit), 0, 5e-12, np.zeros(3), 1e-15, solver=ode.BDF()).ys[0, 1], 2 / np.e, 1e-6)


def test_a_titration_stays_on_the_positive_root_of_its_charge_balance():
    def titration(t, y, _):
        return [1e-3, y[1] + y[0] - 1e-14 / y[1] - 1.8e-7 / (1.8e-5 + y[1])]

    term, controller = ode.ODETerm(titration, mass_matrix=[1, 0]), ode.PIDController(1e-6, 1e-16)
    solution = ode.diffeqsolve(term, ode.Radau5(), 0, 20, None, np.array([0, 1e-7]), stepsize_controller=controller)
    close(solution.ys[0, 1] * 1e12, 1, 1e-4)
