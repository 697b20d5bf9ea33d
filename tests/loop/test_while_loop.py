import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from odesolve import while_loop
from tests.common import mesh_of_two


def test_any_carry():
    def body(carry):
        key, subkey = jax.random.split(carry["key"])
        x = carry["activation"](carry["x"]) + jax.random.normal(subkey)
        return carry | {"n": carry["n"] + 1, "key": key, "x": x, "odd": ~carry["odd"]}

    def run(loop, x):
        init = {"n": 0, "key": jax.random.key(0), "x": x, "odd": np.False_, "name": "walk", "activation": jnp.sin}
        carry = loop(lambda carry: carry["n"] < 5, body, init)
        assert (carry["name"], carry["odd"]) == ("walk", True)
        return carry["x"]

    def python_loop(cond, body, carry):
        while cond(carry):
            carry = body(carry)
        return carry

    ours = jax.value_and_grad(lambda x: run(lambda *args: while_loop(*args, checkpoints=2), x))(0.5)
    np.testing.assert_allclose(ours, jax.value_and_grad(lambda x: run(python_loop, x))(0.5), rtol=1e-13)


@pytest.mark.parametrize(("max_steps", "expected"), [(0, 1), (3, 8), (99, 32), (2**70, 32), (None, 32)])
def test_max_steps(max_steps, expected):
    def run(x):
        return while_loop(lambda x: x < 20, lambda x: 2 * x, x, max_steps=max_steps)

    assert jax.value_and_grad(run)(1.0) == (expected, expected)


def test_python_numbers_take_the_bodys_dtype():
    assert while_loop(lambda x: x < 1, lambda x: x + np.float32(0.25), 0).dtype == np.float32


def test_empty_batch_and_carry():
    assert jax.vmap(jax.grad(lambda x: while_loop(lambda x: x < 9, jnp.exp, x)))(jnp.zeros(0)).shape == (0,)
    assert while_loop(lambda _: True, lambda _: (), (), max_steps=3) == ()


def test_an_unused_part_of_the_carry_does_not_spoil_the_gradient():
    def run(p):
        return while_loop(lambda c: c[0] < 20, lambda c: (c[0] * p, jnp.sqrt(c[0] - 1)), (p / 2, 0.0))[0]

    assert jax.grad(run)(2.0) == 96


def test_ordered_effects_keep_their_order():
    seen = []

    def body(i):
        jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True)
        return i + 1

    while_loop(lambda i: i < 4, body, 0)
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3]


def test_inside_shard_map():
    mesh = mesh_of_two("i")

    def total(body, p):
        def device(p, limit):
            return while_loop(lambda x: x < limit[0], lambda x: body(x, p), 1.0)[None]

        return jax.shard_map(device, mesh=mesh, in_specs=(P(), P("i")), out_specs=P("i"))(
            p, jnp.array([3.0, 20.0])
        ).sum()

    assert jax.jit(jax.grad(total, 1), static_argnums=0)(jnp.multiply, 2.0) == 2 * 2 + 5 * 2**4
    with pytest.raises(ValueError, match="pcast"):
        jax.grad(total, 1)(lambda x, p: jax.lax.cond(x > 0, lambda: x * p, lambda: x), 2.0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cond": True}, "`cond` must be a function"),
        ({"cond": lambda x: x < 1}, "`cond` must return a boolean scalar"),
        ({"body": lambda x: x[:1]}, r"`body`.*float64\[2\] into float64\[1\]"),
        ({"body": lambda x: x.astype(np.float32)}, "`body` must keep"),
        ({"body": lambda x: (x, x)}, "`body` must return a carry with the structure"),
        ({"max_steps": -1}, "`max_steps`"),
        ({"checkpoints": 0}, "`checkpoints`"),
    ],
)
def test_bad_input(change, words):
    with pytest.raises(ValueError, match=words):
        while_loop(**{"cond": lambda x: x[0] < 1, "body": lambda x: x + 1, "init": np.zeros(2)} | change)


def test_checkpoints_that_cannot_fit_are_refused():
    with pytest.raises(ValueError, match="`checkpoints`"):
        jax.grad(lambda x: while_loop(lambda x: x[0] < 9, jnp.exp, x, checkpoints=10**9)[0])(jnp.ones(10**4))
