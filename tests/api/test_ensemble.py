"""`ensemble` against closed forms and NumPy's reductions."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.common import close, decay, mesh_of_two, run_in_child, solve, two_devices

slow = pytest.mark.slow
RATES = np.random.default_rng(0).uniform(0.1, 3, 101)
NAMES = ("sum", "mean", "var", "std", "min", "max")


def decayed(rate, y0=1.0):
    return solve(decay, 0, 1, y0, rate).ys[0]


def blow_up(y0):
    return solve(lambda t, y, _: y**2, 0, 1, y0).ys[0]


def test_solutions_come_in_order():
    def member(x):
        return solve(decay, 0, 1, x["start"], x["rate"], saveat=ode.SaveAt(ts=[0.5, 1]))

    sol = ode.ensemble(member, {"rate": RATES, "start": 2.0}, chunk_size=20)
    close(sol.ys, 2 * np.exp(-np.outer(RATES, [0.5, 1])))
    assert ode.is_successful(sol.result).tolist() == [True] * len(RATES)


@pytest.mark.parametrize(("count", "chunk_size"), [(1, None), (101, 7), pytest.param(64, None, marks=slow)])
def test_reductions_and_their_gradients(count, chunk_size):
    x, edges = np.round(np.random.default_rng(1).normal(size=(count, 2)), 1), [-1, -0.2, 0, 1]
    reduce = {name: name for name in NAMES} | {"all": None, "bins": ode.Histogram(edges)}

    def reduced(x):
        return ode.ensemble(lambda x: dict.fromkeys(reduce, x), x, reduce=reduce, chunk_size=chunk_size)

    found = reduced(x)
    close(found["all"], x, 0)
    assert found["bins"].tolist() == [np.histogram(column, edges)[0].tolist() for column in x.T]
    for name in NAMES:
        close(found[name], getattr(np, name)(x, axis=0), 1e-13)
    smooth = [name for name in NAMES if name != "std"]
    close(
        jax.grad(lambda x: sum(x.sum() for name, x in reduced(x).items() if name in smooth))(x),
        jax.grad(lambda x: sum(getattr(jnp, name)(x, axis=0).sum() for name in smooth))(x),
        1e-13,
    )


@slow
def test_reductions_of_awkward_values():
    def member(x):
        return x > 3, x > 3, cast(x), 1e9 + x, 1j * x, jnp.where(x == 4, np.nan, x), jnp.where(x == 4, np.inf, x)

    def cast(x):
        return x.astype(np.int8) - 20

    with jax.numpy_rank_promotion("raise"):
        found = ode.ensemble(
            member, np.arange(9.0), reduce=("sum", "mean", "max", "var", "var", "min", "max"), chunk_size=2
        )
    np.testing.assert_allclose(found, [5, 5 / 9, -12, 20 / 3, 20 / 3, np.nan, np.inf], rtol=1e-7)


@pytest.mark.parametrize("derivative", [jax.grad, pytest.param(jax.jacfwd, marks=slow)])
def test_derivatives_in_the_inputs_and_a_closure(derivative):
    def mean(y0, rates):
        return ode.ensemble(lambda rate: decayed(rate, y0), rates, reduce="mean", chunk_size=20)

    shared, own = jax.jit(derivative(mean, (0, 1)))(2.0, RATES)
    close(shared, np.exp(-RATES).mean())
    close(own, -2 * np.exp(-RATES) / len(RATES))


@slow
def test_a_module_is_differentiated_without_recompiling():
    traces = []

    class Model(eqx.Module):
        y0: jax.Array

        def __call__(self, rate):
            traces.append(None)
            return decayed(rate, self.y0)

    for y0 in (1.0, 2.0):
        gradient = jax.grad(lambda model: ode.ensemble(model, RATES, reduce="sum") ** 2)(Model(jnp.array(y0)))
        close(gradient.y0, 2 * y0 * np.exp(-RATES).sum() ** 2)
    assert len(traces) == 1


def test_a_failure_names_its_member():
    starts = np.where(np.isin(np.arange(101), [77, 100]), 2, 0.5)
    with pytest.raises(Exception, match=r"collapsed.*t = 0\.(49|50).*member 77 of the ensemble; 2 of 101 failed"):
        ode.ensemble(blow_up, starts, reduce="sum", chunk_size=20)


@slow
def test_a_failure_inside_a_scan_is_reported_too():
    def member(y0):
        return jax.lax.scan(lambda y, _: (blow_up(y), None), y0, length=1)[0]

    starts = np.array([0.5, 0.5, 0.5, 2])
    with pytest.warns(RuntimeWarning, match="collapsed"):
        rows, total = jax.block_until_ready(
            ode.ensemble(lambda x: (member(x),) * 2, starts, reduce=(None, "sum"), devices=two_devices())
        )
    np.testing.assert_allclose([*rows, total], [1, 1, 1, np.nan, np.nan], rtol=1e-7)
    with pytest.raises(Exception, match="collapsed") as raised:
        jax.block_until_ready(ode.ensemble(member, starts, devices=jax.devices()[:1]))
    assert "batch member" not in str(raised.value)


@slow
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_the_users_mesh(axis_type):
    mesh = mesh_of_two(axis_type=axis_type)
    rates = jax.device_put(RATES[:100], jax.NamedSharding(mesh, jax.P("members")))
    rows = ode.ensemble(decayed, rates)
    close(rows, np.exp(-RATES[:100]))
    assert [len(shard.data) for shard in rows.addressable_shards] == [50, 50]
    with jax.set_mesh(mesh):
        close(jax.grad(lambda x: ode.ensemble(decayed, x, reduce="sum"))(RATES), -np.exp(-RATES))


@slow
def test_chosen_devices_and_committed_inputs():
    first, second = two_devices()
    rows = ode.ensemble(decayed, jax.device_put(RATES, first), devices=[second])
    close(rows, np.exp(-RATES))
    assert rows.devices() == {second}


@slow
def test_inside_shard_map_and_vmap():
    def total(rates):
        return ode.ensemble(decayed, rates, reduce="sum", chunk_size=20)[None]

    mesh, expected = mesh_of_two("i"), np.exp(-RATES[:100]).reshape(2, 50)
    close(
        jax.jit(jax.shard_map(total, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")))(RATES[:100]),
        expected.sum(1),
    )
    close(jax.vmap(total)(RATES[:100].reshape(2, 50))[:, 0], expected.sum(1))


def test_progress(capfd):
    for _ in range(2):
        ode.ensemble(jnp.sin, RATES, chunk_size=11, devices=two_devices(), progress=True).block_until_ready()
        jax.effects_barrier()
        percents = [int(x[-4:-1]) for x in capfd.readouterr().err.strip().split("\r") if x]
        assert len(percents) == 10
        assert percents == sorted(percents)
        assert percents[-1] == 100


@slow
def test_memory_does_not_hold_the_trajectories():
    def mean(y0, rates):
        saveat = ode.SaveAt(ts=np.linspace(0, 1, 1000))
        return ode.ensemble(lambda k: solve(decay, 0, 1, y0, k, saveat=saveat).ys, rates, reduce="mean").sum()

    compiled = jax.jit(jax.value_and_grad(mean)).lower(1.0, jax.ShapeDtypeStruct((10**6,), float)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**29  # All trajectories would take 8 GB.


@slow
def test_random_keys_in_float32_on_one_device_without_leaks():
    printed = run_in_child("""
        import jax, odesolve as ode

        def mean(y0):
            def member(key):
                term = ode.ODETerm(lambda t, y, k: -k * y)
                return ode.diffeqsolve(term, ode.Tsit5(), 0, 1, 0.1, y0, jax.random.uniform(key)).ys[0]

            return ode.ensemble(member, jax.random.split(jax.random.key(0), 20_001), reduce="mean")

        with jax.checking_leaks():
            print(jax.grad(mean)(2.0))
    """)
    close(float(printed), 1 - np.exp(-1), 3e-3)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"fn": 3}, "`fn`"),
        ({"fn": decay}, "`fn`"),
        ({"inputs": [1.0, 2.0]}, "`inputs`"),
        ({"inputs": (RATES, RATES[1:])}, "`inputs`"),
        ({"inputs": RATES[:0]}, "`inputs`"),
        ({"inputs": np.array(1.0)}, "`inputs`"),
        ({"reduce": "median"}, "`reduce`"),
        ({"reduce": jnp.mean}, "`reduce`"),
        ({"reduce": ["sum", "max"]}, "`reduce`"),
        ({"fn": lambda x: 1j * x, "reduce": "max"}, "`reduce`"),
        ({"fn": lambda x: x * jnp.ones(10**7), "inputs": np.ones(10**6)}, "`reduce`"),
        ({"chunk_size": 0}, "`chunk_size`"),
        ({"devices": 2}, "`devices`"),
        ({"progress": "yes"}, "`progress`"),
    ],
)
def test_bad_input_is_named(options, named):
    with pytest.raises(ValueError, match=named):
        ode.ensemble(**{"fn": jnp.sin, "inputs": RATES} | options)


@pytest.mark.parametrize("edges", [10, [1], [2, 1], [0, np.nan], [[0, 1]], "auto"])
def test_bad_edges_are_named(edges):
    with pytest.raises(ValueError, match="`edges`"):
        ode.Histogram(edges)
