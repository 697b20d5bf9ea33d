"""Where Jacobians come from, and how their systems are solved."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.sparse

import odesolve as ode
from tests.common import close, decay, each, paired, solve

CONTROLLER = ode.PIDController(1e-8, 1e-8)
slow = pytest.mark.slow


def forced(t, y, k):
    """From (1, 1) at t = 0, y = (e^−kt, e^−2kt)."""
    return jnp.stack([-k * y[0] + 100 * (jnp.exp(-k * t) - y[0]), -1000 * (y[1] - y[0] ** 2) - 2 * k * y[1]])


@jax.custom_vjp
def reverse_only(t, y, k):
    return forced(t, y, k)


reverse_only.defvjp(lambda *x: (forced(*x), x), lambda x, cotangent: jax.vjp(forced, *x)[1](cotangent))


def on_the_host(t, y, k):
    def numpy_field(t, y, k):
        t, y, k = map(np.asarray, (t, y, k))
        return np.array([-k * y[0] + 100 * (np.exp(-k * t) - y[0]), -1000 * (y[1] - y[0] ** 2) - 2 * k * y[1]])

    return jax.pure_callback(numpy_field, jax.ShapeDtypeStruct(y.shape, y.dtype), t, y, k)


SOURCES = {
    "reverse": ode.ODETerm(forced, jacobian="reverse"),
    "differences": ode.ODETerm(forced, jacobian="finite_difference"),
    "custom_vjp": ode.ODETerm(reverse_only),
    "given": ode.ODETerm(forced, jacobian=jax.jacfwd(forced, 1), time_derivative=jax.jacfwd(forced, 0)),
    "coloured in reverse": ode.ODETerm(reverse_only, jacobian_sparsity=[[1, 0], [1, 1]]),
}


@paired(quick=0, solver=[ode.Radau5(), ode.Rodas5P(), ode.BDF(), ode.Rodas5P(), ode.BDF()], source=SOURCES)
def test_each_source_of_derivatives(solver, source):
    def final(k, term):
        sol = solve(term, 0, 1, np.ones(2), k, solver=solver, controller=CONTROLLER)
        return sol.ys[0, 1], sol.stats["num_steps"]

    (value, steps), gradient = jax.value_and_grad(final, has_aux=True)(0.5, SOURCES[source])
    close((value, gradient), np.exp(-1) * np.array([1, -2]), 1e-6)
    assert steps == pytest.approx(int(jax.grad(final, has_aux=True)(0.5, forced)[1]), rel=0.1)


@pytest.mark.parametrize("solver", [ode.Rodas5P(), pytest.param(ode.Radau5(), marks=slow)], ids=["Rodas5P", "Radau5"])
def test_a_callback_gets_finite_differences(solver):
    calls = []

    def field(t, y, k):
        jax.debug.callback(lambda: calls.append(None))
        return on_the_host(t, y, k)

    sol = solve(field, 0, 1, np.ones(2), 0.5, solver=solver, controller=ode.PIDController(1e-6, 1e-6))
    close(sol.ys[0], np.exp([-0.5, -1]), 1e-5)
    jax.effects_barrier()
    assert sol.stats["num_vf_evals"] == len(calls)


@slow
def test_given_derivatives_backwards_in_time():
    def mirrored(t, y, k):
        return {"a": -forced(-t, y["a"], k)}

    term = ode.ODETerm(mirrored, jacobian=jax.jacfwd(mirrored, 1), time_derivative=jax.jacfwd(mirrored, 0))
    close(solve(term, 0, -1, {"a": np.ones(2)}, 0.5, solver=ode.Rodas5P()).ys["a"][0], np.exp([-0.5, -1]))


@slow
def test_an_approximate_jacobian_serves_newton_and_not_rosenbrock():
    term = ode.ODETerm(forced, jacobian=lambda t, y, k: [[-90, 0], [1500, -1100]])
    assert solve(term, 0, 1, np.ones(2), 0.5, solver=ode.Rodas4(), throw=False).result == ode.RESULTS.invalid_jacobian
    got = jax.value_and_grad(lambda k: solve(term, 0, 1, np.ones(2), k, solver=ode.BDF()).ys[0, 1])(0.5)
    close(got, np.exp(-1) * np.array([1, -2]), 1e-6)


@slow
def test_an_infinite_derivative_at_the_start():
    sol = solve(lambda t, y, _: jnp.stack([jnp.sqrt(t), jnp.sqrt(y[0])]), 0, 1, np.zeros(2), solver=ode.Rodas5P())
    close(sol.ys[0], [2 / 3, (2 / 3) ** 0.5 * 4 / 7])


def ring(size):
    """Heat with a drift on a ring, a mode of it, and that mode's exact decay at t = 0.01."""
    angle = 2 * np.pi * np.arange(size) / size

    def field(t, u, k):
        return k * size**2 * (jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1)) + size * (jnp.roll(u, 1) - u)

    def exact(k):
        shift = np.exp(-1j * angle[1])
        rate = -4 * k * (size * np.sin(angle[1] / 2)) ** 2 + size * (shift - 1)
        return (jnp.exp(0.01 * rate) * np.exp(1j * angle)).real

    return field, np.cos(angle), exact


def by_fft(t, u, k, gamma, v):
    """The inverse for the diffusion alone."""
    rates = 4 * k * (len(v) * np.sin(np.pi * np.arange(len(v) // 2 + 1) / len(v))) ** 2
    return jnp.fft.irfft(jnp.fft.rfft(v) / (1 + gamma * rates), len(v))


RING = scipy.sparse.diags([1.0] * 4, [-63, -1, 1, 63], (64, 64))
ALGEBRA = {
    "LAPACK": ({"jacobian_sparsity": np.ones((64, 64))}, {}),
    "sparse": ({"jacobian_sparsity": "auto"}, {}),
    "sparse by differences": (
        {"jacobian_sparsity": RING + scipy.sparse.identity(64), "jacobian": "finite_difference"},
        {},
    ),
    "preconditioned": ({}, {"preconditioner": by_fft}),
    "unpreconditioned": ({}, {"preconditioner": lambda t, y, k, gamma, v: v}),
    "Lineax QR": ({"jacobian_sparsity": "auto"}, {"linear_solver": lx.QR()}),
    "Lineax GMRES": ({}, {"linear_solver": lx.GMRES(1e-11, 1e-11), "preconditioner": by_fft}),
}


@pytest.mark.parametrize(
    ("method", "algebra"),
    [
        pytest.param(method, algebra, marks=() if (method, algebra) == ("BDF", "sparse") else slow)
        for method, kinds in {
            "BDF": ["sparse", "preconditioned", "Lineax GMRES"],
            "Rodas4P": ["LAPACK", "sparse by differences", "unpreconditioned"],
            "Kvaerno4": ["sparse"],
            "Radau5": ["LAPACK", "sparse", "preconditioned", "Lineax QR"],  # Its systems alone are complex.
        }.items()
        for algebra in kinds
    ],
)
def test_each_kind_of_linear_algebra(method, algebra):
    (field, u0, exact), (term_options, solver_options) = ring(64), ALGEBRA[algebra]
    term, solver = ode.ODETerm(field, **term_options), getattr(ode, method)(**solver_options)
    got = jax.value_and_grad(lambda k: solve(term, 0, 0.01, u0, k, solver=solver, controller=CONTROLLER).ys[0, 5])
    close(got(2.0), jax.value_and_grad(lambda k: exact(k)[5])(2.0), 1e-6)


@slow
@pytest.mark.parametrize(
    "linear", [lx.LU(), lx.SVD(), lx.Cholesky(), lx.Tridiagonal(), lx.CG(1e-10, 1e-10), lx.BiCGStab(1e-10, 1e-10)]
)
def test_any_lineax_solver(linear):
    u0, rate = np.sin(np.pi * np.arange(1, 8) / 8), 4 * np.sin(np.pi / 16) ** 2
    sol = solve(lambda t, u, _: jnp.diff(jnp.pad(u, 1), 2), 0, 1, u0, solver=ode.Rodas5P(linear_solver=linear))
    close(sol.ys[0], np.exp(-rate) * u0)


@pytest.mark.optimised
@each(ode.BDF(), ode.Rodas5P(), ode.Radau5(), ode.Kvaerno5(), quick=["Rodas5P"])
def test_twenty_thousand_states_need_no_dense_matrix(solver):
    field, u0, exact = ring(20_000)
    term, controller = ode.ODETerm(field, jacobian_sparsity="auto"), ode.PIDController(1e-6, 1e-6)
    run = (
        jax.jit(lambda u0: solve(term, 0, 0.01, u0, 1.0, solver=solver, controller=controller).ys[0])
        .lower(u0)
        .compile()
    )
    assert run.memory_analysis().temp_size_in_bytes < 2**26
    close(run(u0), exact(1.0), 1e-5)


def test_a_dense_jacobian_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match=r"1,000,000 states.*jacobian_sparsity.*GMRES"):
        solve(lambda t, y, _: y - y.mean(), 0, 1, np.ones(10**6), solver=ode.BDF())


@slow
def test_a_jacobian_given_as_the_entries_of_its_pattern():
    field, u0, exact = ring(64)
    pattern = scipy.sparse.csr_array(RING + scipy.sparse.identity(64))

    def entries(t, u, k):
        return jax.jacfwd(field, 1)(t, u, k)[pattern.nonzero()]

    term = ode.ODETerm(field, jacobian=entries, jacobian_sparsity=pattern)
    close(solve(term, 0, 0.01, u0, 1.0, solver=ode.Rodas4()).ys[0], exact(1.0))


@pytest.mark.parametrize("mass", [None, pytest.param(np.array([[1, 0.5], [0, 1]]), marks=slow)], ids=["field", "mass"])
def test_an_incomplete_pattern_is_named(mass):
    """The missing entry of the Jacobian is zero at the start. A mass matrix's own are added if they are known."""
    field = (lambda t, y, _: -y * y[::-1]) if mass is None else (lambda t, y, _: -y)

    def solved(mass, y0):
        term = ode.ODETerm(field, mass_matrix=mass, jacobian_sparsity=np.eye(2))
        return solve(term, 0, 1, y0, solver=ode.Rodas4(), throw=False)

    assert jax.jit(solved)(mass, np.zeros(2)).result == ode.RESULTS.invalid_sparsity
    if mass is not None:
        close(solved(mass, np.ones(2)).ys[0], np.array([1.5, 1]) / np.e)


@pytest.mark.parametrize(
    "options",
    [
        {"jacobian": "backward"},
        {"jacobian": np.eye(2)},
        {"jacobian": lambda y: y},
        {"jacobian": lambda t, y, args: jnp.eye(3)},
        {"time_derivative": lambda t, y, args: jnp.ones(3)},
        {"jacobian_sparsity": "sparse"},
        {"jacobian_sparsity": np.ones(2)},
        {"jacobian_sparsity": np.eye(3)},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        solve(ode.ODETerm(decay, **options), 0, 1, np.ones(2), 1.0, solver=ode.Rodas4())
