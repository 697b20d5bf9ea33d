"""Input that must just work."""

import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import odesolve as ode
from tests.common import close, decay, mesh_of_two, needs_sound_shard_map, paired, run_in_child, solve

Pair = collections.namedtuple("Pair", "x v")


def decay_each(t, y, args):
    return jax.tree.map(jnp.negative, y)


@pytest.mark.parametrize(
    "y0",
    [
        1,
        np.array([1, 2]),
        [1.0, 2],
        np.ones((2, 3)),
        {"a": 1.0, "b": (np.ones(2), None), "large": np.ones((40, 40))},
        Pair(1.0, np.ones(2)),
        1 + 2j,
        {"real": 1.0, "complex": np.array([1j]), "single": np.float32(2), "empty": np.zeros((0, 2))},
        np.zeros(0),
        {},
        None,
    ],
    ids=lambda y0: type(y0).__name__,
)
def test_states(y0):
    sol = solve(decay_each, 0, 1, y0, saveat=ode.SaveAt(ts=[0.5], t1=True, dense=True), max_steps=64)
    assert jax.tree.structure(sol.ys) == jax.tree.structure(y0)
    for ys, between, start in zip(*map(jax.tree.leaves, (sol.ys, sol.evaluate(0.25), y0)), strict=True):
        close(ys, np.multiply.outer(np.exp([-0.5, -1]), start))
        close(between, np.exp(-0.25) * np.float64(1) * start)


@pytest.mark.parametrize(
    ("y0", "field"),
    [
        (np.array([1.0, 0.0]), lambda t, y, args: [y[1], -y[0]]),
        ([1.0, 0.0], lambda t, y, args: jnp.array([y[1], -y[0]])),
        (Pair(1.0, 0.0), lambda t, y, args: (y.v, -y.x)),
    ],
)
def test_a_field_may_return_another_kind_of_sequence(y0, field):
    close(np.ravel(solve(field, 0, 1, y0).ys), [np.cos(1), -np.sin(1)])


def test_a_field_may_return_a_number():
    sol = solve(lambda t, y, args: 2, 0, 1, {"a": np.zeros(2), "b": 1})
    close([*sol.ys["a"][0], *sol.ys["b"]], [2, 2, 3])


def test_precision():
    single, loose = np.float32, ode.PIDController(1e-5, 1e-5)

    def run(t1, rate):
        y0 = {"single": single(1), "double": np.float64(1), "complex": np.complex64(1), "weak": 1.0}
        return solve(lambda t, y, rate: jax.tree.map(lambda x: -rate * x, y), 0, t1, y0, rate, controller=loose).ys

    mixed = run(single(1), np.float64(2))
    assert {name: str(y.dtype) for name, y in mixed.items()} == {
        "single": "float32",
        "double": "float64",
        "complex": "complex64",
        "weak": "float32",
    }
    close(list(mixed.values()), np.exp(-2), 1e-4)
    close(jax.grad(lambda rate: run(single(1), rate)["single"][0])(2.0), -np.exp(-2), 1e-4)
    assert run(1.0, 2.0)["single"].dtype == np.float64  # The state is at least as precise as the time.


def test_no_absolute_tolerance_with_a_component_that_stays_zero():
    field = lambda t, y, args: jnp.array([-y[0], 0, y[0]])  # noqa: E731
    sol = solve(field, 0, 30, np.array([1.0, 0, 0]), controller=ode.PIDController(rtol=1e-9, atol=0))
    np.testing.assert_allclose(sol.ys[0], [np.exp(-30), 0, 1], rtol=1e-7)


@pytest.mark.parametrize(("t0", "span"), [(1e9, 1.0), (0.0, 1e-12), (1.0, -(2.0**-40)), (0.0, 1e12), (-1e9, -1.0)])
def test_scales_of_time(t0, span):
    close(solve(decay, t0, t0 + span, 1.0, np.float64(1 / span)).ys, [np.exp(-1)])


@paired(controller=["adaptive", "constant"], dtype=[np.complex64, np.float32])
def test_strict_promotion(controller, dtype):
    real = np.finfo(dtype).dtype.type

    def loss(y0, t1):
        clip = ode.PIDController(1e-6, np.full(3, 1e-6), dtmin=np.float64(1e-5), pcoeff=0.1, jump_ts=[0.3], step_ts=[1])
        options = (
            {"controller": clip} if controller == "adaptive" else {"controller": ode.ConstantStepSize(), "dt0": 0.1}
        )
        saveat = ode.SaveAt(ts=np.array([0.5], real), steps=2, t0=True, t1=True, dense=True)
        adjoint = ode.RecursiveCheckpointAdjoint(3)
        sol = solve(decay_each, 0, t1, y0, solver=ode.DOP853(), saveat=saveat, max_steps=20, adjoint=adjoint, **options)
        return sol.evaluate(1).real.sum() + sol.ys[0].real.sum()

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        gradient = jax.jit(jax.vmap(jax.grad(loss, (0, 1))))(np.ones((1, 2, 3), dtype), np.array([2], real))
    close(gradient[0], 1 + np.exp(-1), 1e-5)


@pytest.mark.slow
def test_without_jit():
    def value(k):
        return solve(decay, 0, 1, 1.0, k, controller=ode.PIDController(1e-6, 1e-6), saveat=ode.SaveAt(ts=[0.5])).ys[0]

    with jax.disable_jit():
        close(jax.value_and_grad(value)(1.0), np.exp(-0.5) * np.array([1, -0.5]), 1e-4)
        close(jax.vmap(value)(jnp.array([1.0, 2.0])), np.exp([-0.5, -1]), 1e-4)


def test_a_solve_within_a_field():
    def outer(k):
        def field(t, y, args):
            return solve(lambda s, z, args: -k * z, 0, t, 1.0, solver=ode.Bosh3(), max_steps=1024).ys[0]

        return solve(field, 0, 1, 0.0, solver=ode.Bosh3()).ys[0]

    close(jax.jit(jax.value_and_grad(outer))(0.7), jax.value_and_grad(lambda k: (1 - jnp.exp(-k)) / k)(0.7), 1e-6)


@needs_sound_shard_map
@paired(passed=["closure", "args", "closure"], check_vma=[True, True, False])
def test_inside_shard_map(passed, check_vma):
    """The devices take different numbers of steps, so a collective in the loop would deadlock."""
    mesh = mesh_of_two()
    rates = np.array([0.1, 0.2, 5.0, 9.0])

    def member(shared, rate):
        def field(t, y, args):
            return -jnp.where(t >= 0, (shared if passed == "closure" else args) * 2, 0) * rate * y

        saveat = ode.SaveAt(ts=[0.25, 0.5])
        adjoint = ode.RecursiveCheckpointAdjoint(3)
        return solve(
            field, 0, 1, 1.0, shared if passed == "args" else None, solver=ode.DOP853(), saveat=saveat, adjoint=adjoint
        ).ys[1]

    sharded = jax.shard_map(
        jax.vmap(member, (None, 0)),
        mesh=mesh,
        in_specs=(P(), P("members")),
        out_specs=P("members"),
        check_vma=check_vma,
    )
    value, gradient = jax.jit(jax.value_and_grad(lambda shared: sharded(shared, rates).sum()))(1.0)
    close((value, gradient), (np.exp(-rates).sum(), -(rates * np.exp(-rates)).sum()))


def sharded_rates(axis_type):
    mesh = mesh_of_two(axis_type=axis_type)
    return mesh, jax.device_put(np.array([0.1, 0.2, 5.0, 9.0]), NamedSharding(mesh, P("members")))


def test_sharded_batch():
    _, rates = sharded_rates(jax.sharding.AxisType.Auto)
    close(jax.jit(jax.vmap(lambda rate: solve(decay, 0, 1, 1.0, rate).ys[0]))(rates), np.exp(-np.asarray(rates)))


def test_explicitly_sharded_state():
    mesh, rates = sharded_rates(jax.sharding.AxisType.Explicit)
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(lambda rates: solve(decay, 0, 1, jnp.ones_like(rates), rates).ys.sum()))(rates)
    close(gradient, -np.exp(-np.asarray(rates)))


def test_a_solution_can_be_pickled():
    sol = pickle.loads(pickle.dumps(solve(decay, 0, 1, 1.0, 1.0, saveat=ode.SaveAt(dense=True))))
    close(sol.evaluate(0.5), np.exp(-0.5))


def test_float32_by_default():
    printed = run_in_child("""
        import jax, numpy as np, odesolve as ode

        def saved(k, max_steps):
            return ode.diffeqsolve(
                ode.ODETerm(lambda t, y, k: -k * y), ode.Tsit5(), 0, 2, None, np.ones(2), k, max_steps=max_steps,
                saveat=ode.SaveAt(ts=np.linspace(0, 2, 3)), stepsize_controller=ode.PIDController(1e-5, 1e-5),
                adjoint=ode.RecursiveCheckpointAdjoint(2),
            ).ys[1, 0]

        for max_steps in (4096, 10**10):
            value, gradient = jax.value_and_grad(saved)(1.0, max_steps)
            print(value.dtype, abs(value - np.exp(-1)) < 1e-4, abs(gradient + np.exp(-1)) < 1e-4)
    """)
    assert printed.split() == ["float32", "True", "True"] * 2
