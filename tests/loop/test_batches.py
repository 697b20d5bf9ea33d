"""Batches that run on native workers. The reference is each member solved alone, or a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import odesolve as ode
from odesolve._loop import native
from tests.common import FAMILIES, close, decay, each, solve
from tests.native.harness import needs_native

pytestmark = needs_native
slow = pytest.mark.slow
RATES = np.random.default_rng(0).uniform(0.1, 3, 131)
TS = np.array([0, 0.3, 1])


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """The arguments of each batch that workers take."""
    runs, run = [], native.call_members
    monkeypatch.setattr(native, "call_members", lambda *arguments: runs.append(arguments) or run(*arguments))
    with ode.backend("native"):
        yield runs
    assert runs


def forced(t, y, k):
    """Solved by (exp(−k t), exp(−2 k t)) from ones."""
    return jnp.stack([-k * y[0], -30 * (y[1] - y[0] ** 2) - 2 * k * y[1]])


def exact(k):
    return jnp.exp(-k * np.outer(TS, [1, 2]))


def saved(k, **options):
    return solve(forced, 0, 1, np.ones(2), k, saveat=ode.SaveAt(ts=TS), **options).ys


@pytest.mark.optimised
@each(*FAMILIES, quick=["Tsit5"])
def test_values_and_gradients_in_every_family(solver):
    def with_gradient(fn):
        return jax.jit(jax.vmap(jax.grad(lambda k: (lambda ys: (ys.sum(), ys))(fn(k)), has_aux=True)))(RATES)

    for got, expected in zip(with_gradient(lambda k: saved(k, solver=solver)), with_gradient(exact), strict=True):
        close(got, expected, 1e-6)


@pytest.mark.parametrize("count", [2, 17, pytest.param(64, marks=slow)])
def test_a_member_takes_the_steps_that_it_would_alone(count):
    def run(k):
        sol = solve(forced, 0, k, np.ones(2), k, saveat=ode.SaveAt(steps=True, dense=True), max_steps=400)
        return sol.ts, sol.stats["num_steps"], sol.evaluate(k / 2)

    (ts, steps, middle), alone = jax.vmap(run)(RATES[:count]), lax.map(run, RATES[:count])
    close(steps, alone[1], 0)
    close(ts, alone[0], 1e-4)  # A step's size is computed in single precision, from an estimate that cancels digits.
    close(middle, alone[2], 1e-11)


TRANSFORMS = {
    "grad(vmap)": lambda f: jax.grad(lambda k: jnp.sum(jax.vmap(f)(k) ** 2)),
    "vmap(jacfwd)": lambda f: jax.vmap(jax.jacfwd(lambda k: f(k.sum()))),
    "vmap(jacrev)": lambda f: jax.vmap(jax.jacrev(f)),
    "jacrev(vmap)": lambda f: jax.jacrev(lambda k: jax.vmap(f)(k).sum(0)),
    "vmap(hessian)": lambda f: jax.vmap(jax.hessian(f)),
    "nested": lambda f: lambda k: jax.vmap(lambda a: jax.vmap(jax.grad(lambda b: f(a * b).sum()))(k[:5]))(k[:21]),
}


@pytest.mark.parametrize("name", ["grad(vmap)", *(pytest.param(x, marks=slow) for x in list(TRANSFORMS)[1:])])
def test_transforms(name):
    close(jax.jit(TRANSFORMS[name](saved))(RATES), TRANSFORMS[name](exact)(RATES), 1e-6)


@slow
def test_nested_batches_that_map_different_operands():
    def total(y0, rates):
        grid = jax.vmap(jax.vmap(lambda y, k: solve(decay, 0, 1, y, k).ys[0], (0, None)), (None, 0))(y0, rates)
        return jnp.sum(grid * np.arange(3 * 23).reshape(3, 23))

    def expected(y0, rates):
        return jnp.sum(jnp.exp(-rates)[:, None] * y0 * np.arange(3 * 23).reshape(3, 23))

    jax.tree.map(close, *(jax.value_and_grad(f, (0, 1))(RATES[:23], RATES[:3]) for f in (total, expected)))


def forward(fn, has_aux):
    return lambda x: jax.jvp(fn, (x,), (1.0,), has_aux=has_aux)[1:]


@pytest.mark.parametrize("derivative", [jax.grad, pytest.param(forward, marks=slow)])
def test_stragglers_among_quick_members(derivative, runs):
    def final(w):
        ys = solve(
            lambda t, y, w: w * jnp.stack([y[1], -y[0]]), 0, 1, np.array([0.0, 1]), w, saveat=ode.SaveAt(ts=TS)
        ).ys
        return ys[-1, 0], ys[:, 0]

    # More than a chunk of stragglers, and the last member among them.
    w = np.where(np.arange(960) % 10 == 9, 50, 1) * np.linspace(1, 1.2, 960)
    gradients, rows = jax.jit(jax.vmap(derivative(final, has_aux=True)))(w)
    close(gradients, np.cos(w), 1e-6)
    close(rows, np.sin(np.outer(w, TS)), 1e-6)
    assert all(lanes > 1 and (refills or order) for _, _, _, lanes, refills, *order in runs)


def test_a_failed_member_spoils_no_other():
    def loss(k, starts):
        sol = jax.vmap(lambda y0: solve(lambda t, y, k: k * y**2, 0, 1, y0, k, throw=False))(starts)
        succeeded = ode.is_successful(sol.result)
        return jnp.sum(jnp.where(succeeded, sol.ys[:, 0], 0)), succeeded

    starts = np.linspace(-1, 0.8, 70)
    starts[[3, 69]] = 2, np.nan
    good = np.delete(starts, [3, 69])
    (value, succeeded), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(1.0, starts)
    assert np.flatnonzero(~succeeded).tolist() == [3, 69]
    close((value, gradient), (np.sum(good / (1 - good)), np.sum((good / (1 - good)) ** 2)), 1e-6)


def _scanned(x):
    return lax.scan(lambda carry, row: (carry * jnp.cos(row), carry + row), x[0], x, reverse=True)[1]


def _looped(x):
    return lax.while_loop(lambda v: jnp.sum(v**2) > 0.3, lambda v: v / 2, x)


OPERATIONS = {
    "set": lambda x: jnp.zeros(3).at[0].set(x[1]).at[1:].add(x[:2]).at[-1].mul(x[0]),
    "places": lambda x: jnp.outer(x, x).at[1, 2].set(x[0]).at[:, 0].add(x).at[5].set(x)[1].at[7].add(x[1], mode="clip"),
    "indices": lambda x: x[np.array([2, 0, 0])].at[np.array([1, 1])].add(x[:2]),
    "lookup": lambda x: x[jnp.argmax(x)] * x.at[jnp.argmin(x)].set(0.5) + jnp.interp(x, TS, TS**2),
    "products": lambda x: jnp.outer(x, x) @ x + x @ np.tri(3) + jnp.einsum("ij,ij->j", jnp.outer(x, x), np.tri(3)),
    "layout": lambda x: jnp.roll(x, 1) + jnp.pad(x, 1)[:3] + jnp.tile(x, 2)[::2] + jnp.cumsum(x[::-1]) + jnp.sort(x),
    "reductions": lambda x: x.prod() + x.min() * jnp.linalg.norm(x) + jax.nn.softmax(x) * jnp.any(x > 1),
    "branches": lambda x: lax.switch((2 * x[0]).astype(int), [jnp.sin, jnp.cos, jnp.ones_like], x),
    "loops": lambda x: _scanned(x) + _looped(lax.stop_gradient(x)),
    "complex": lambda x: jnp.exp(1j * x).real + abs(x + 1j),
    "random": lambda x: jax.random.normal(jax.random.fold_in(jax.random.key(0), (3 * x[0]).astype(int)), (3,)),
}


@slow
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_what_a_field_may_do(operation):
    def steps(y0):
        options = {"solver": ode.Euler(), "dt0": 0.25, "controller": ode.ConstantStepSize()}
        return solve(lambda t, y, _: operation(y), 0, 0.5, y0, **options).ys[0] @ TS

    def by_hand(y):
        y = y + 0.25 * operation(y)
        return (y + 0.25 * operation(y)) @ TS

    starts = RATES[:120].reshape(40, 3) / 2
    found, expected = (jax.jit(jax.vmap(jax.value_and_grad(f)))(starts) for f in (steps, by_hand))
    jax.tree.map(lambda a, b: close(a, b, 1e-12), found, expected)


@slow
def test_the_public_loop_in_float32_with_a_key():
    def halvings(x, key):
        def body(carry):
            return carry[0] / 2, carry[1] + 1, jax.random.fold_in(carry[2], 1)

        return ode.while_loop(lambda carry: carry[0] > 1, body, (x, 0, key))[:2]

    x = np.exp(4 * RATES).astype(np.float32)
    (rest, count), keys = np.frexp(x), jax.random.split(jax.random.key(0), len(x))
    found = jax.vmap(halvings)(x, keys)
    assert found[0].dtype == np.float32
    close(found, (rest, count), 0)
