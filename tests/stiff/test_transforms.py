"""Stiff solvers under derivatives, batching and sharding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
from jax import P

import odesolve as ode
from benchmarks.published import POLLU, ROBER
from tests.common import close, each, mesh_of_two, name_of, paired, run_in_child, solve, terms_for

FAMILIES = ode.Rodas5P(), ode.Radau5(), ode.BDF(), ode.Kvaerno5(), ode.KenCarp4(), ode.AutoSwitch()


def slow_and_fast(t, y, k):
    """x = (1 + (t − t0) k)⁻¹ if it starts at 1, and z follows x² closely."""
    x, z = y
    return jnp.stack([-k * x**2, -1000 * (z - x**2) - 2 * k * x**3])


def exact(x0, k, t0, t):
    x = x0 / (1 + k * x0 * (t - t0))
    return x + x**2


def total(solver, x0, k, t0, t, **options):
    """At a save time and at the end."""
    y0, saveat = jnp.stack([x0, x0**2]), ode.SaveAt(ts=t[None], t1=True)
    return solve(slow_and_fast, t0, 2 * t, y0, k, solver=solver, saveat=saveat, **options).ys.sum()


def exact_total(x0, k, t0, t):
    return exact(x0, k, t0, t) + exact(x0, k, t0, 2 * t)


POINT = np.array([1.2, 0.7, 0.1, 0.9])


@each(*FAMILIES, ode.ImplicitEuler(), ode.HalfSolver(ode.BDF()), quick=["Rodas5P", "BDF"])
def test_gradients_match_the_closed_form(solver):
    tolerance = {1: 1e-3, 2: 1e-4}.get(solver.order(None), 2e-6)
    options = {"controller": ode.PIDController(1e-8, 1e-8), "max_steps": 20_000}
    got = jax.jit(jax.value_and_grad(lambda p: total(solver, *p, **options)))(POINT)
    expected = np.hstack(jax.value_and_grad(lambda p: exact_total(*p))(POINT))
    close(np.hstack(got)[:3], expected[:3], tolerance)
    close(np.hstack(got)[3:], expected[3:], max(tolerance, 1e-4))  # These hold the interpolant's slope, an order lower.


@each(*FAMILIES)
def test_forward_mode_and_second_derivatives(solver):
    def with_second_derivative(f):
        return jax.jit(lambda k: jax.jvp(jax.value_and_grad(lambda k: f(1.2, k, 0.1, jnp.array(0.9))), (k,), (1.0,)))

    close(with_second_derivative(lambda *p: total(solver, *p))(0.7), with_second_derivative(exact_total)(0.7), 1e-6)


@each(ode.Rodas4(), ode.Radau5(), ode.Kvaerno3(), ode.BDF(max_order=1))
def test_derivatives_are_those_of_the_steps(solver):
    """With steps far too long for accuracy, so that only the exact discrete derivative agrees with differences."""

    @jax.jit
    def final(k):
        field, constant = lambda t, y, k: -k * y**3 + jnp.sin(k * t * y[::-1]), ode.ConstantStepSize()
        return solve(field, 0, 1, np.array([1.0, 0.3]), k, solver=solver, dt0=0.5, controller=constant).ys.sum()

    first = jax.jit(jax.grad(final))
    for f, derivative in ((final, first), (first, jax.grad(first))):
        close(derivative(2.0), (8 * (f(2.01) - f(1.99)) - f(2.02) + f(1.98)) / 0.12, 1e-6)


@paired(quick=0, solver=[*FAMILIES[:4], ode.AutoSwitch(stiff=ode.BDF())], max_steps=[None, 4096])
def test_any_number_of_checkpoints_gives_the_same_gradient(solver, max_steps):
    options = {"adjoint": ode.RecursiveCheckpointAdjoint(3), "max_steps": max_steps}
    got = jax.grad(lambda p: total(solver, *p, **options))(POINT)
    close(got[:2], jax.grad(lambda p: exact_total(*p))(POINT)[:2], 1e-6)


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "problem", "end"), [(ode.Rodas5P(), ROBER, 1e3), (ode.BDF(), POLLU, 60.0)], ids=["rober", "pollu"]
)
def test_gradients_match_scipy_on_the_sensitivity_equations(solver, problem, end):
    direction = problem.args * np.cos(np.arange(len(problem.args)))

    @jax.jit
    def both(t, z):
        y, dy = jnp.split(z, 2)
        return jnp.concatenate(jax.jvp(lambda y, k: problem.f(t, y, k), (y, problem.args), (dy, direction)))

    options = {"jac": jax.jit(jax.jacfwd(both, 1)), "rtol": 1e-9, "atol": 1e-13}
    reference = scipy.integrate.solve_ivp(both, (0, end), np.pad(problem.y0, (0, len(problem.y0))), "Radau", **options)
    controller = ode.PIDController(1e-9, 1e-13)
    got = jax.grad(lambda k: solve(problem.f, 0, end, problem.y0, k, solver=solver, controller=controller).ys[0, 0])
    np.testing.assert_allclose(got(problem.args) @ direction, reference.y[len(problem.y0), -1], rtol=1e-6)


@each(*FAMILIES, quick=["Kvaerno5"])
def test_a_batch_with_a_failed_member(solver):
    def members(k):
        field, y0s = lambda t, y, k: k * y**2, jnp.array([-1.0, -1000.0, 5.0])
        sol = jax.vmap(lambda y0: solve(field, 0, 1, y0, k, solver=solver, throw=False))(y0s)
        return jnp.where(ode.is_okay(sol.result), sol.ys[:, 0], 0).sum(), ode.is_okay(sol.result)

    (value, okay), gradient = jax.jit(jax.value_and_grad(members, has_aux=True))(1.0)
    assert okay.tolist() == [True, True, False]
    close((value, gradient), (-1 / 2 - 1000 / 1001, 1 / 4 + (1000 / 1001) ** 2), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "options"),
    [
        *((solver, {}) for solver in (ode.Radau5(), ode.KenCarp4(), ode.AutoSwitch())),
        (ode.Rodas4(), {"jacobian_sparsity": np.eye(50), "mass_matrix": np.ones(50)}),
        (ode.BDF(preconditioner=lambda *arguments: arguments[-1]), {"mass_matrix": np.eye(50)}),
    ],
    ids=name_of,
)
def test_inside_shard_map(solver, options):
    mesh, rates = mesh_of_two(), np.array([0.1, 0.2, 5.0, 900.0])

    def member(shared, rate):
        size = 50 if options else 2
        terms = terms_for(solver, lambda t, y, k: -k * rate * y * np.ones(size), **options)
        return solve(terms, 0, 1, jnp.ones(size), shared, solver=solver).ys[0, 0]

    sharded = jax.shard_map(
        jax.vmap(member, (None, 0)), mesh=mesh, in_specs=(P(), P("members")), out_specs=P("members")
    )
    got = jax.jit(jax.value_and_grad(lambda shared: sharded(shared, rates).sum()))(1.0)
    close(got, (np.exp(-rates).sum(), -(rates * np.exp(-rates)).sum()), 1e-6)


@each(*FAMILIES)
def test_the_derivative_of_a_solve_of_no_length(solver):
    close(jax.grad(lambda t1: solve(lambda t, y, _: -3 * y, 1.0, t1, 2.0, solver=solver).ys[0])(1.0), -6)


@each(*FAMILIES)
def test_lowering_for_accelerators(solver):
    gradient = jax.jit(jax.grad(lambda p: total(solver, *p, throw=False)))
    program = jax.export.export(gradient, platforms=["cuda", "tpu"])(POINT).mlir_module()
    assert not any(word in program for word in ("callback", "xla_cpu", "lapack"))


@pytest.mark.slow
def test_no_tracer_leaks():
    printed = run_in_child(
        """
        import jax, jax.numpy as jnp, numpy as np, odesolve as ode

        def final(k, solver, **options):
            term = ode.ODETerm(lambda t, y, args: -k * y, **options)
            controller = ode.PIDController(1e-5, 1e-5)
            return ode.diffeqsolve(term, solver, 0, 1, None, jnp.ones(2), stepsize_controller=controller).ys[0, 0]

        with jax.checking_leaks():
            for solver in ode.Kvaerno3(), ode.AutoSwitch():
                print(jax.grad(final)(1.0, solver))
            print(jax.grad(lambda k: final(k, ode.Radau5(), mass_matrix=np.eye(2), jacobian_sparsity="auto"))(1.0))
        """,
        timeout=300,
    )
    close(np.array(printed.split(), float), np.full(3, -np.exp(-1)), 1e-3)
