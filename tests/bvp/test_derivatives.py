"""`solve_bvp` under JAX's transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.bvp.test_solve_bvp import ZERO, X, bratu, bratu_solution, pinned
from tests.common import close

slow = pytest.mark.slow


def layer(q):
    """y″ = k² y on (a, b), from c to 0. It reads q in each way that it can."""
    k, a, b, c, at = q
    result = ode.solve_bvp(
        lambda x, y, k: np.vstack([y[1], k**2 * y[0]]), lambda ya, yb, k: [ya[0] - c, yb[0]],
        a + (b - a) * X, ZERO, args=(k,), tol=1e-9,
    )  # fmt: skip
    return jnp.stack([result.sol(at)[0], result.yp[0, 0]])


def exact_layer(q):
    k, a, b, c, at = q
    return c * jnp.stack([jnp.sinh(k * (b - at)), -k * jnp.cosh(k * (b - a))]) / jnp.sinh(k * (b - a))


@pytest.mark.parametrize(
    "mode", [jax.jacrev, pytest.param(jax.jacfwd, marks=[slow, pytest.mark.xla]), pytest.param(jax.hessian, marks=slow)]
)
def test_derivatives_reach_args_closures_the_ends_and_the_point(mode):
    q = np.array([20, -0.5, 1.5, 2, -0.45])
    for found, exact in zip(mode(layer)(q), mode(exact_layer)(q), strict=True):
        close(found, exact, 1e-8, atol=1e-8 * abs(exact).max())


@slow
def test_the_derivative_of_an_eigenvalue_in_a_singular_term():
    """In a unit ball of dimension d, it is the square of the first zero of the Bessel function of order d/2 − 1."""

    def eigenvalue(d):
        return ode.solve_bvp(
            lambda x, y, p: np.vstack([y[1], -p[0] * y[0]]), lambda a, b, p: [a[0] - 1, a[1], b[0]],
            X, np.array([1 - X**2, -2 * X]), p=[9.0], S=jnp.diag(jnp.stack([0, 1 - d])), tol=1e-9,
        ).p[0]  # fmt: skip

    # The zero's derivative in the order is Si(2π) there.
    close(jax.value_and_grad(eigenvalue)(3.0), (np.pi**2, np.pi * 1.4181515761326284), 1e-8)


@slow
def test_each_member_of_a_batch_has_its_own_mesh_and_its_own_failure():
    def middle(k):
        result = ode.solve_bvp(bratu, pinned, X, ZERO, args=(k,), tol=1e-9)
        return result.sol(0.5)[0], result

    (values, results), slopes = jax.jit(jax.vmap(jax.value_and_grad(middle, has_aux=True)))(np.array([0.1, 3.0, 4.0]))
    exact = np.array([[bratu_solution(0.5, k + d, (0, 4.7)) for d in (-1e-5, 0, 1e-5)] for k in (0.1, 3)])
    close(values[:2], exact[:, 1], 1e-9)
    close(slopes[:2], (exact[:, 2] - exact[:, 0]) / 2e-5, 1e-6)
    assert np.isnan(slopes[2])
    assert results.status.tolist() == [0, 0, 4]
    assert "no solution" in results.message[2]
    assert np.less(*(results.x[:2] < 1).sum(1))


@slow
def test_float32_and_a_traced_mesh_that_does_not_increase():
    with jax.enable_x64(False):
        solve = jax.jit(lambda x: ode.solve_bvp(bratu, pinned, x, ZERO, args=(1.0,)))
        close(solve(X).sol(0.5)[0], bratu_solution(0.5, 1, (0, 4)), 1e-5)
        assert "increasing" in solve(-X).message


LOADS = {
    "a comparison": lambda x, c: np.where(x < c, 1.0, 0) + np.where(x < 0.5, x - 0.5, 0) - np.minimum(x - 0.5, 0),
    "a search": lambda x, c: jnp.array([1.0, 0])[jnp.searchsorted(c[None], x)],
    "a floor": lambda x, c: 1 - jnp.floor((x / c) ** 0.1),
}


@pytest.mark.parametrize(
    ("name", "mode"),
    [pytest.param(*x, marks=slow) for x in zip(LOADS, [jax.jacrev, jax.jacfwd, jax.hessian], strict=True)],
)
def test_a_jump_at_a_node_moves_as_the_field_says(name, mode):
    """A string of length b is loaded up to c. The mesh knows nothing of c, and stretches with b."""

    def slope(q):
        c, b = q
        return ode.solve_bvp(lambda x, y: jnp.stack([y[1], LOADS[name](x, c)]), pinned, b * X, ZERO).y[1, -1]

    q = np.array([0.5, 1.0])
    close(mode(slope)(q), mode(lambda q: q[0] ** 2 / (2 * q[1]))(q), 1e-9)


@slow
def test_a_jump_whose_place_is_hidden_has_no_derivative_in_it():
    def slope(c, size):
        def fun(x, y):
            return jnp.stack([y[1], size * jax.lax.fori_loop(0, 2, lambda _, z: z + (x < c) / 2, 0 * x)])

        return ode.solve_bvp(fun, pinned, X, ZERO).y[1, -1]

    assert np.isnan(jax.jacfwd(slope)(0.5, 1.0))
    close(jax.grad(slope, 1)(0.5, 1.0), 0.125)


@slow
def test_the_mesh_suits_the_derivative_of_a_solution_that_is_zero():
    def flux(q):
        functions = (
            lambda x, y: jnp.stack([y[1], 1e6 * (y[0] - q[1] * np.cos(60 * x))]),
            lambda a, b: [a[1], b[0] - q[0]],
        )
        return ode.solve_bvp(*functions, X, ZERO, tol=1e-6).sol(1.0)[1]

    share = 1e6 / (1e6 + 3600)
    close(jax.grad(flux)(np.zeros(2)), [1e3, -share * (60 * np.sin(60) + 1e3 * np.cos(60))], 1e-6)


@slow
def test_the_derivative_in_a_bound_on_a_control_and_a_result_as_the_next_guess():
    def solved(bound, x, guess):
        def extremal(t, y):
            return jnp.stack([y[1], jnp.clip(-y[3], -bound, bound), 0 * t, -y[2]])

        return ode.solve_bvp(extremal, lambda a, b: [a[0] - 1, a[1], b[0], b[1]], x, guess)

    def costate(bound):
        first = solved(1.2, 2.2 * X, np.zeros((4, 5)))
        return solved(bound, first.x, first.y).y[3, 0]

    close(jax.grad(costate)(1.0), jax.grad(lambda u: 1.1 * u / jnp.sqrt(3 * (1.21 - 1 / u)))(1.0), 1e-3)
