import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest

import odesolve as ode
from tests.common import FAMILIES, close, decay, each, paired, solve

slow = pytest.mark.slow
TS = np.array([0, 0.3, 1.1, 2])


def moments(t, y, rate):
    return {"area": y, "others": jnp.stack([y**2, jnp.cos(25 * t)])}


def exact_moments(rate, t):
    squares = (1 - jnp.exp(-2 * rate * t)) / (2 * rate)
    return {"area": (1 - jnp.exp(-rate * t)) / rate, "others": jnp.stack([squares, jnp.sin(25 * t) / 25], -1)}


def all_close(got, expected, *tolerance):
    jax.tree.map(lambda x, y: close(x, y, *tolerance), got, expected)


@each(*FAMILIES, ode.Bosh3(), ode.Dopri8(), ode.HalfSolver(ode.Bosh3()), quick=["Tsit5", "BDF"])
def test_an_integrand_that_is_faster_than_the_state(solver):
    saveat = ode.SaveAt(ts=TS, integrand=moments)
    solution = solve(decay, 0, 2, 1.0, 0.7, solver=solver, saveat=saveat, max_steps=20_000)
    all_close(solution.integrals, exact_moments(0.7, TS))
    assert solution.ys.shape == TS.shape


@slow
@pytest.mark.parametrize("t1", [2, -2])
def test_each_sub_has_its_rows(t1):
    subs = {"steps": ode.SubSaveAt(t0=True, steps=2, t1=True), "end": ode.SubSaveAt(t1=True, fn=lambda t, y, _: 0 * t)}
    solution = solve(decay, 0, t1, 1.0, 0.7, saveat=ode.SaveAt(subs=subs, integrand=moments))
    assert np.isinf(solution.integrals["steps"]["area"][-1])
    solution = solution.trimmed()
    for name, ts in solution.ts.items():
        all_close(solution.integrals[name], exact_moments(0.7, ts))


@paired(solver=[ode.Tsit5(), ode.Rodas5P()], mode=[jax.jacrev, jax.jacfwd])
def test_derivatives_in_a_batch(solver, mode):
    def integrals(x):
        saveat = ode.SaveAt(ts=x[1] * TS, integrand=moments)
        return solve(decay, 0, 2 * x[1], 1.0, x[0], solver=solver, saveat=saveat).integrals

    xs = np.array([[0.7, 1.0], [2.0, 0.4]])
    all_close(jax.vmap(mode(integrals))(xs), jax.vmap(mode(lambda x: exact_moments(x[0], x[1] * TS)))(xs), 1e-6)


@slow
def test_the_error_of_a_derivative_is_controlled_where_the_value_has_none():
    def cost(weight):
        saveat = ode.SaveAt(t1=True, integrand=lambda t, y, _: weight * jnp.cos(25 * t))
        return solve(decay, 0, 2, 1.0, 0.0, saveat=saveat).integrals[0]

    close(jax.grad(cost)(0.0), np.sin(50) / 25, 1e-6)


def test_the_time_for_which_a_condition_holds():
    def time_above(level, rate):
        return solve(decay, 0, 5, 1.0, rate, saveat=ode.SaveAt(t1=True, integrand=lambda t, y, _: y > level)).integrals[
            0
        ]

    value, gradient = jax.value_and_grad(time_above, (0, 1))(0.4, 0.7)
    close((value, *gradient), (-np.log(0.4) / 0.7, -1 / (0.4 * 0.7), np.log(0.4) / 0.7**2))


@slow
def test_a_short_pulse_in_the_integrand():
    saveat = ode.SaveAt(t1=True, integrand=lambda t, y, _: jnp.where((t > 3) & (t < 3.001), y, 0))
    close(solve(decay, 0, 5, 2.0, 0.0, saveat=saveat).integrals[0], 0.002)


@pytest.mark.xla
@slow
def test_across_impulses_and_up_to_an_event():
    """The area under the curve is what has been cleared, over the rate."""

    def area(x):
        options = {
            "impulses": ode.Impulses(x[1:2], lambda i, t, y, _: y + x[2]),
            "event": ode.Event(lambda t, y, _, **__: y - 0.1, optx.Newton(1e-12, 1e-12)),
        }
        return solve(
            decay, 0, 50, 1.0, x[0], saveat=ode.SaveAt(t1=True, integrand=lambda t, y, _: y), **options
        ).integrals[0]

    x = np.array([0.7, 0.5, 2.0])
    close(area(x), 2.9 / 0.7)
    close(jax.grad(area)(x), [-2.9 / 0.7**2, 0, 1 / 0.7], 1e-6)


@slow
def test_constant_steps_keep_their_order_and_length():
    options = {"solver": ode.Bosh3(), "controller": ode.ConstantStepSize()}
    saveat = ode.SaveAt(t1=True, integrand=lambda t, y, _: y**2)
    coarse, fine = (solve(decay, 0, 2, 1.0, 0.5, dt0=h, saveat=saveat, **options) for h in (0.1, 0.05))
    assert fine.stats["num_steps"] == 40
    close(np.log2((coarse.integrals - 1 + np.exp(-2)) / (fine.integrals - 1 + np.exp(-2))), 3, 0.1)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ode.SaveAt(t1=True, integrand=lambda y: y), "`integrand`"),
        (lambda: ode.SaveAt(dense=True, integrand=moments), "needs times"),
        (lambda: solve(decay, 0, 1, 1.0, 1.0, saveat=ode.SaveAt(t1=True, integrand=lambda *_: None)), "must return"),
        (
            lambda: solve(
                decay, 0, 1, 1.0, 1.0, saveat=ode.SaveAt(t1=True, integrand=moments), adjoint=ode.BacksolveAdjoint()
            ),
            "`BacksolveAdjoint`.*`integrand`",
        ),
    ],
)
def test_bad_input_is_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()
