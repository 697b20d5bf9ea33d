"""`while_loop` under JAX's transformations, against closed forms and unrolled Python loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, jacfwd, jacrev, jit, lax, vmap

from odesolve import while_loop

LIMITS = [{"max_steps": 16}, {"max_steps": 16, "checkpoints": 2}, {"checkpoints": 2}]
PAIR = np.array([2.0, 3.0])  # The loop gives p**5 near 2 and p**3 near 3.


def total(fn):
    return lambda p: fn(p).sum()


NESTINGS = {
    "value": (lambda f: f, 2.0, 32),
    "grad": (grad, 2.0, 80),
    "jacfwd": (jacfwd, 2.0, 80),
    "linearize": (lambda f: lambda p: jax.linearize(f, p)[1](1.0), 2.0, 80),
    "hessian": (jax.hessian, 2.0, 160),
    "forward over forward": (lambda f: jacfwd(jacfwd(f)), 2.0, 160),
    "grad of grad": (lambda f: grad(grad(f)), 2.0, 160),
    "grad of jacfwd": (lambda f: grad(jacfwd(f)), 2.0, 160),
    "third order, reverse": (lambda f: grad(grad(grad(f))), 2.0, 240),
    "third order, mixed": (lambda f: jacrev(jacfwd(grad(f))), 2.0, 240),
    "vmap of grad": (lambda f: vmap(grad(f)), PAIR, [80, 27]),
    "vmap of jacfwd": (lambda f: vmap(jacfwd(f)), PAIR, [80, 27]),
    "grad of vmap": (lambda f: grad(total(vmap(f))), PAIR, [80, 27]),
    "grad of vmap of grad": (lambda f: grad(total(vmap(grad(f)))), PAIR, [160, 18]),
    "hessian of vmap": (lambda f: jax.hessian(total(vmap(f))), PAIR, np.diag([160, 18])),
    "grad of nested vmap": (lambda f: grad(total(vmap(vmap(f)))), np.array([PAIR, PAIR[::-1]]), [[80, 27], [27, 80]]),
    "checkpoint": (lambda f: grad(jax.checkpoint(f)), 2.0, 80),
    "checkpoint of vmap": (lambda f: grad(total(jax.checkpoint(vmap(f)))), PAIR, [80, 27]),
    "vmap of checkpoint": (lambda f: grad(total(vmap(jax.checkpoint(f)))), PAIR, [80, 27]),
    "hessian of checkpoint": (lambda f: jax.hessian(jax.checkpoint(f)), 2.0, 160),
    "checkpoint of grad": (lambda f: grad(jax.checkpoint(grad(f))), 2.0, 160),
    "scan": (lambda f: grad(total(lambda p: lax.map(f, p))), PAIR, [80, 27]),
    "scan of checkpoint": (lambda f: grad(total(lambda p: lax.map(jax.checkpoint(f), p))), PAIR, [80, 27]),
    "vmap of grad of cond": (lambda f: vmap(grad(lambda p: lax.cond(p < 2.5, f, jnp.square, p))), PAIR, [80, 6]),
}


@pytest.mark.parametrize("limits", LIMITS, ids=str)
@pytest.mark.parametrize("name", NESTINGS)
def test_nesting(name, limits):
    transform, p, expected = NESTINGS[name]

    def power(p):
        return while_loop(lambda x: x < 20, lambda x: x * p, 1.0, **limits)

    np.testing.assert_allclose(jit(transform(power))(p), expected, rtol=1e-13)


def pendulum(n, weights, x):
    """`n` steps of a map that mixes its components."""
    return lambda carry: carry[0] < n, lambda carry: (carry[0] + 1, x + 0.9 * jnp.tanh(weights @ carry[1]))


def unrolled(n, weights, x, length):
    def step(y, i):
        return jnp.where(i < n, x + 0.9 * jnp.tanh(weights @ y), y), None

    return lax.scan(step, x, jnp.arange(length))[0]


@pytest.mark.parametrize("max_steps", [70, None])
@pytest.mark.parametrize("checkpoints", [1, 2, 3, 4, 7, 12, 70])
def test_any_slot_count_gives_the_same_gradient(checkpoints, max_steps):
    rng = np.random.default_rng(checkpoints)
    weights, x = np.linalg.qr(rng.normal(size=(3, 3)))[0], 0.1 * rng.normal(size=3)

    @jit
    def both(n):
        def ours(weights, x):
            return while_loop(*pendulum(n, weights, x), (0, x), max_steps=max_steps, checkpoints=checkpoints)[1][0]

        return grad(ours, (0, 1))(weights, x), grad(lambda w, x: unrolled(n, w, x, 70)[0], (0, 1))(weights, x)

    for n in range(71):
        for got, expected in zip(*both(n), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-11, atol=1e-14, err_msg=f"{n} steps")


@pytest.mark.parametrize(
    "limits", [{"max_steps": 30}, {"max_steps": 30, "checkpoints": 3}, {"checkpoints": 3}], ids=str
)
@pytest.mark.parametrize("size", [3, 12], ids=["summed at the end", "pooled"])
def test_shared_gradient_ignores_members_without_cotangent(size, limits):
    rng = np.random.default_rng(size)
    weights, xs, ns = rng.normal(size=(size, size)) / size, rng.normal(size=(4, size)), np.array([9, 30, 0, 17])
    spoilt = np.where(np.arange(4)[:, None] == 1, np.nan, xs)
    good = np.array([0, 2, 3])

    def ours(weights, xs):
        ys = vmap(lambda n, x: while_loop(*pendulum(n, weights, x), (0, x), **limits)[1])(ns, xs)
        return jnp.sum(ys[good] ** 2)

    def reference(weights, xs):
        return jnp.sum(vmap(lambda n, x: unrolled(n, weights, x, 30))(ns, xs)[good] ** 2)

    for got, expected in zip(grad(ours, (0, 1))(weights, spoilt), grad(reference, (0, 1))(weights, xs), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-11, atol=1e-14)


def count_bodies(steps, **limits):
    calls = []

    def body(carry):
        jax.debug.callback(lambda: calls.append(None))
        return carry[0] + 1, jnp.sin(carry[1])

    grad(lambda x: while_loop(lambda carry: carry[0] < steps, body, (0, x), **limits)[1])(1.0)
    jax.effects_barrier()
    return len(calls)


@pytest.mark.parametrize("max_steps", [20, 1000, None])
def test_nothing_is_recomputed_while_the_steps_fit(max_steps):
    assert count_bodies(20, max_steps=max_steps, checkpoints=20) == 2 * 20  # Forwards, and within each VJP.


@pytest.mark.parametrize(("steps", "checkpoints", "passes"), [(400, 30, 4), (1000, 10, 12)])
def test_recomputation_stays_near_the_binomial_bound(steps, checkpoints, passes):
    assert count_bodies(steps, checkpoints=checkpoints) <= passes * steps


def test_zero_tangents_stay_symbolic():
    def loop(p):
        def body(carry):
            i, x, zero = carry
            return i + 1, x * p + jnp.sqrt(zero), zero * zero

        return while_loop(lambda carry: carry[0] < 3, body, (0, 1.0, 0.0))[1]

    assert jacfwd(loop)(2.0) == grad(loop)(2.0) == 12


def test_custom_vjp_body_works_in_reverse():
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, g: (3 * g,))  # Not the true derivative, to show that it is used.
    assert grad(lambda x: while_loop(lambda x: x < 7, double, x))(1.0) == 27


def test_complex_second_derivative():
    def loop(z):
        return jnp.real(while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * z + jnp.conj(c[1])), (0, z))[1])

    def reference(z):
        y = z
        for _ in range(3):
            y = y * z + jnp.conj(y)
        return jnp.real(y)

    def second(f):
        return grad(lambda z: jnp.abs(grad(f)(z)))(0.3 + 0.7j)

    np.testing.assert_allclose(second(loop), second(reference), rtol=1e-13)


def test_loop_within_a_loop():
    def nested(p):
        inner = lambda x: while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * p), (0, x), max_steps=2)[1]  # noqa: E731
        return while_loop(lambda x: x < 50, inner, 1.0, max_steps=8)

    np.testing.assert_allclose(vmap(grad(nested))(PAIR), [6 * 2**5, 4 * 3**3])
    np.testing.assert_allclose(jax.hessian(nested)(2.0), 30 * 2**4)


def test_members_that_communicate():
    def run(loop, x):
        return vmap(lambda x: loop(lambda y: jnp.sin(y) * lax.pmean(y, "batch"), x), axis_name="batch")(x)[0]

    def ours(step, x):
        return while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, step(c[1])), (0, x))[1]

    expected = grad(lambda x: run(lambda step, x: step(step(step(x))), x))(PAIR)
    np.testing.assert_allclose(grad(lambda x: run(ours, x))(PAIR), expected, rtol=1e-13)


def test_batch_too_large_for_the_first_tape():
    def loss(x):
        return while_loop(lambda c: c[0] < 40, lambda c: (c[0] + 1, 1.01 * c[1]), (0, x), max_steps=4096)[1].sum()

    xs = jnp.ones((512, 100))
    compiled = jit(vmap(grad(loss))).lower(xs).compile()
    np.testing.assert_allclose(compiled(xs), 1.01**40, rtol=1e-13)
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * xs.nbytes


def test_gradient_memory_grows_like_the_root_of_max_steps():
    def memory(max_steps):
        def loss(x):
            return while_loop(lambda x: x[0] > 0.1, jnp.sin, x, max_steps=max_steps).sum()

        return jit(grad(loss)).lower(jnp.ones(10_000)).compile().memory_analysis().temp_size_in_bytes

    assert 5 < memory(10**6) / memory(10**4) < 11
