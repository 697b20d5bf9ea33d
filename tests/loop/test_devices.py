"""Sharded batches, and programs for accelerators."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.common import FAMILIES, close, decay, each, mesh_of_two, run_in_child, solve

slow = pytest.mark.slow
RATES = np.random.default_rng(0).uniform(0.1, 30, 70)
AXIS_TYPES = pytest.mark.parametrize(
    "axis_type", [jax.sharding.AxisType.Auto, pytest.param(jax.sharding.AxisType.Explicit, marks=slow)], ids=str
)


def sharded(x, axis_type):
    return jax.device_put(x, jax.NamedSharding(mesh_of_two(axis_type=axis_type), jax.P("members")))


def collectives_in_loops(compiled):
    """The lines of the compiled program that communicate, and that a loop reaches. A native kernel hides its loops."""
    text = compiled.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.S | re.M))
    pending, reached = re.findall(r"(?:body|condition)=%([\w.-]+)", text), set()
    assert pending, "The program has no loop."
    while pending:
        reached.add(name := pending.pop())
        pending += [x for x in re.findall(r"%([\w.-]+)", bodies[name]) if x in bodies and x not in reached]
    return [x for name in reached for x in re.findall(r" (?:all|collective)-[\w-]+\(.*", bodies[name])]


def test_a_collective_in_a_loop_is_found():
    """JAX's own batched loop asks all devices, at each step, whether any member goes on."""
    halved = jax.vmap(lambda x: jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x))
    assert collectives_in_loops(jax.jit(halved).lower(sharded(RATES, jax.sharding.AxisType.Auto)).compile())


@pytest.fixture(params=["auto", "xla"])
def backend(request):
    with ode.backend(request.param):
        yield request.param


@AXIS_TYPES
def test_a_sharded_batch_has_no_collective_in_its_loops(axis_type, backend):
    def loss(y0, rates):
        return jax.vmap(lambda rate: solve(decay, 0, 1, y0, rate).ys[0])(rates).sum()

    rates = sharded(RATES, axis_type)
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(2.0, rates).compile()
    value, (shared, own) = compiled(2.0, rates)
    close((value / 2, shared), [np.exp(-RATES).sum()] * 2)
    close(own, -2 * np.exp(-RATES))
    if backend == "xla":
        assert not collectives_in_loops(compiled)


@slow
@AXIS_TYPES
def test_gradients_of_each_member_of_a_sharded_batch(axis_type):
    gradient = jax.vmap(jax.grad(lambda rate: solve(decay, 0, 1, 1.0, rate, solver=ode.Rodas5P()).ys[0]))
    close(jax.jit(gradient)(sharded(RATES, axis_type)), -np.exp(-RATES))


@slow
def test_lanes_inside_shard_map(backend):
    def device(y0, rates):
        return jax.vmap(jax.grad(lambda rate: solve(decay, 0, 1, y0, rate).ys[0]))(rates)

    mesh, split = mesh_of_two(), jax.P("members")
    compiled = (
        jax.jit(jax.shard_map(device, mesh=mesh, in_specs=(jax.P(), split), out_specs=split))
        .lower(2.0, RATES)
        .compile()
    )
    close(compiled(2.0, RATES), -2 * np.exp(-RATES))
    if backend == "xla":
        assert not collectives_in_loops(compiled)


@slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_stiff_gradient_takes_the_same_steps_inside_shard_map(check_vma):
    def run(shared, rate):
        sol = solve(lambda t, y, _: -jnp.exp(shared) * rate * y, 0, 1, 1.0, solver=ode.Rodas5P())
        return sol.ys[0], sol.stats["num_steps"]

    def batch(shared, rates):
        return jax.vmap(run, (None, 0))(shared, rates)

    def steps(fn):
        return jax.jit(lambda *x: jax.vjp(fn, *x, has_aux=True)[2])(0.0, RATES[:4])

    split = jax.P("members")
    divided = jax.shard_map(batch, mesh=mesh_of_two(), in_specs=(jax.P(), split), out_specs=split, check_vma=check_vma)
    np.testing.assert_allclose(steps(divided), steps(batch), rtol=0.2)


def test_a_failure_on_one_device_raises():
    """If only that device raised, the runtime would abort the process."""
    printed = run_in_child("""
        import jax
        jax.config.update("jax_num_cpu_devices", 2)
        import numpy as np, odesolve as ode
        from tests.loop.test_devices import sharded, solve

        def final(y0):
            return solve(lambda t, y, _: y**2, 0, 1, y0, controller=ode.PIDController(1e-5, 1e-5)).ys[0]

        starts, kinds = np.array([0.1, 0.2, 0.3, 2], np.float32), jax.sharding.AxisType
        for total, x in [
            *((lambda x: jax.vmap(final)(x).sum(), sharded(starts, kind)) for kind in (kinds.Auto, kinds.Explicit)),
            (lambda x: ode.ensemble(final, x, reduce="sum"), starts),
        ]:
            try:
                jax.jit(total)(x).block_until_ready()
            except Exception as error:
                print(str(error).splitlines()[-1])
    """)
    assert len(re.findall(r"collapsed.*member 3.*; 1 of 4 failed", printed)) == 3


def in_float32(solver):
    """A batch of values and gradients."""

    def final(rate):
        steps = {"dt0": np.float32(1e-3), "controller": ode.ConstantStepSize()}
        if not isinstance(solver, ode.Euler):
            steps = {"controller": ode.PIDController(1e-5, 1e-7)}
        return solve(
            decay, np.float32(0), np.float32(1), np.ones(2, np.float32), rate, solver=solver, throw=False, **steps
        ).ys[0, 0]

    return jax.jit(lambda rates: (jax.vmap(final)(rates), jax.vmap(jax.grad(final))(rates)))


def traces_of_the_cpu(batch, rates):
    program = jax.export.export(batch, platforms=["cuda", "tpu"])(rates).mlir_module()
    return re.findall(r"xla_cpu|lapack|callback|optimization_barrier", program)


@each(*FAMILIES, ode.Euler(), ode.HalfSolver(ode.Heun()), quick=["Tsit5"])
def test_programs_for_accelerators_hold_nothing_of_the_cpu(solver):
    assert not traces_of_the_cpu(in_float32(solver), np.ones(70, np.float32))


def test_an_sde_for_accelerators_holds_nothing_of_the_cpu():
    def final(rate, key):
        path = ode.VirtualBrownianTree(0, 1, 0.01, (), key, ode.SpaceTimeLevyArea)
        terms = ode.MultiTerm(ode.ODETerm(decay), ode.ControlTerm(lambda t, y, rate: 1.0, path))
        return ode.diffeqsolve(terms, ode.ShARK(), 0, 1, 0.1, 1.0, rate, throw=False).ys[0]

    def batch(rates):
        return jax.vmap(jax.value_and_grad(final))(rates, jax.random.split(jax.random.key(0), len(rates)))

    assert not traces_of_the_cpu(jax.jit(batch), RATES)


@each(ode.Tsit5(), ode.BDF())
def test_an_exported_solve_reloads_and_runs(solver):
    rates = (RATES / 10).astype(np.float32)
    stored = jax.export.export(in_float32(solver), platforms=["cpu", "cuda", "tpu"])(rates).serialize()
    values, gradients = jax.export.deserialize(stored).call(rates)
    assert values.dtype == gradients.dtype == jnp.float32
    close((values, -gradients), [np.exp(-rates)] * 2, 1e-4)


@each(ode.Tsit5(), ode.Rodas5P())
def test_an_export_with_a_symbolic_batch_runs_at_any_size(solver):
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), np.float32)
    exported = jax.export.export(in_float32(solver))(batch)
    for size in (1, 300):
        values, gradients = exported.call(rates := np.linspace(0.5, 2, size, dtype=np.float32))
        close((values, -gradients), [np.exp(-rates)] * 2, 1e-4)
    with pytest.raises(ValueError, match=r"`y0` has the symbolic shape \(b,\)"):
        jax.export.export(jax.jit(lambda y0: solve(decay, 0, 1, y0, 1.0).ys))(batch)
