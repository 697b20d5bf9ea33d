"""The five rules of the filtered core in docs/architecture.md."""

import dataclasses
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import partial_eval

import odesolve as ode
from odesolve._tracing.closure import closure_convert
from odesolve._tracing.jaxprs import walk
from tests.common import close, decay, run_in_child, solve

# Rule 1: never hash or keep a callable that holds tracers.


@pytest.mark.slow
def test_no_tracer_leaks():
    printed = run_in_child(
        """
        import functools, jax, jax.numpy as jnp, numpy as np
        from odesolve import *

        def solve(k, wrap=lambda f: f):
            term = ODETerm(wrap(lambda t, y, args: -k * y))
            saveat = SaveAt(ts=[1.0], fn=lambda t, y, args: k * y)
            return diffeqsolve(term, Tsit5(), 0, 1, None, jnp.ones_like(k), saveat=saveat,
                               stepsize_controller=PIDController(1e-6, 1e-6)).ys.sum()

        def loop(k):
            return while_loop(lambda x: x.sum() < 9 * k.sum(), lambda x: 2 * x * k, jnp.ones_like(k)).sum()

        with jax.checking_leaks():
            sol = diffeqsolve(ODETerm(lambda t, y, args: -y), Dopri5(), t0=0, t1=3, dt0=0.1, y0=1,
                              saveat=SaveAt(ts=[0., 1., 2., 3.]),
                              stepsize_controller=PIDController(rtol=1e-5, atol=1e-5))
            print(np.abs(sol.ys - np.exp(-sol.ts)).max() < 1e-5)
            for shape in ((2,), (3, 1)):
                print(np.allclose(jax.jit(jax.grad(solve))(jnp.ones(shape)), 0, atol=1e-4))
                print(np.allclose(jax.grad(loop)(jnp.ones(shape)), 64))
            print(np.allclose(jax.vmap(lambda k: solve(k, jax.tree_util.Partial))(jnp.ones(2)), np.exp(-1)))
            print(np.allclose(jax.jit(jax.hessian(loop))(1.0), 192))
    """,
        timeout=240,
    )
    assert printed.split() == ["True"] * 7


@dataclasses.dataclass
class Unhashable:
    factor: object

    def __call__(self, *args):
        return self.factor * args[len(args) // 2]


@dataclasses.dataclass(frozen=True)
class HashedByValue:
    factor: object

    __call__ = Unhashable.__call__


@pytest.mark.parametrize("kind", [Unhashable, HashedByValue])
def test_callables_that_hold_tracers(kind):
    close(jax.grad(lambda k: ode.while_loop(lambda x: x < 20, kind(k), 1.0))(2.0), 80)
    close(jax.jit(lambda k: solve(kind(k), 0, 1, 1.0).ys)(0.5), [np.exp(0.5)])


def test_the_cache_lets_go_of_functions():
    field = lambda t, y, args: -y  # noqa: E731
    alive = weakref.ref(field)
    close(solve(field, 0, 1, 1.0).ys, [np.exp(-1)])
    del field
    gc.collect()
    assert alive() is None


def test_a_converted_function_refuses_other_shapes():
    converted, constants = closure_convert(lambda x: 2 * x, jnp.ones(2))
    close(converted(constants, jnp.arange(2.0)), [0, 2])
    with pytest.raises(TypeError, match=r"traced for .*\[2\].*called with .*\[3\]"):
        converted(constants, jnp.ones(3))


# Rules 2 and 3: flattening ignores the leaves' values, and unflattening runs no constructor.


def public_objects():
    sol = solve(decay, 0, 1, 1.0, 1.0, saveat=ode.SaveAt(dense=True, t1=True, solver_state=True, controller_state=True))
    return [
        ode.MultiTerm(ode.ODETerm(decay), ode.ODETerm(decay)),
        ode.HalfSolver(ode.Tsit5()),
        ode.PIDController(1e-3, {"a": np.ones(2)}, dtmin=0.1, step_ts=[1, 2], jump_ts=[3]),
        ode.StepTo([0, 1]),
        ode.ConstantStepSize(),
        ode.SaveAt(subs={"a": ode.SubSaveAt(ts=[1.0], steps=2)}, dense=True),
        ode.RecursiveCheckpointAdjoint(3),
        ode.ThirdOrderHermitePolynomialInterpolation(t0=0, t1=1, y0=0, y1=1, k0=1, k1=1),
        ode.RESULTS.nonfinite,
        sol,
    ]


@pytest.mark.parametrize("leaf", [True, object(), "text", -1, np.zeros((2, 2))], ids=lambda x: type(x).__name__)
def test_structure_survives_any_leaves(leaf):
    for tree in public_objects():
        structure = jax.tree.structure(tree)
        assert jax.tree.structure(jax.tree.map(lambda _: leaf, tree)) == structure
        assert jax.tree.structure(eqx.combine(*eqx.partition(tree, eqx.is_array))) == structure


def test_batches_of_our_objects():
    def run(controller, saveat):
        return solve(decay, 0, 1, 1.0, 1.0, controller=controller, saveat=saveat).ys[0]

    build = eqx.filter_vmap(lambda x: (ode.PIDController(1e-9 * x, 1e-9), ode.SaveAt(ts=x[None])))
    close(eqx.filter_vmap(run)(*build(jnp.array([0.25, 1.0]))), np.exp([-0.25, -1]))


@jax.tree_util.register_pytree_node_class
class Vector3:
    """A state whose unflattening insists on its shape."""

    def __init__(self, xyz):
        assert not hasattr(xyz, "shape") or xyz.shape == (3,)
        self.xyz = xyz

    def tree_flatten(self):
        return (self.xyz,), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def test_a_users_state_is_only_rebuilt_with_its_own_shapes():
    def saved(xyz):
        saveat = ode.SaveAt(ts=[0.5, 1], steps=True, fn=lambda t, y, args: y.xyz)
        return solve(lambda t, y, args: Vector3(-y.xyz), 0, 0.5 + 0.5, Vector3(xyz), saveat=saveat, max_steps=32).ys[
            0, 0
        ]

    def looped(xyz):
        return ode.while_loop(lambda v: v.xyz[0] < 9, lambda v: Vector3(2 * v.xyz), Vector3(xyz)).xyz[0]

    close(jax.vmap(jax.grad(saved))(jnp.ones((2, 3)))[:, 0], jax.vmap(saved)(jnp.ones((2, 3))))
    close(jax.vmap(jax.grad(looped))(jnp.ones((2, 3)))[:, 0], 16)


# Rule 4: static work is NumPy, and a run-time choice is `jnp.where`.


def test_known_values_are_checked_while_tracing():
    with pytest.raises(ValueError, match=r"`saveat\.ts`"):
        jax.eval_shape(lambda y0: solve(decay, 0, 1, y0, 1.0, saveat=ode.SaveAt(ts=[2.0]), throw=False), 1.0)


def test_direction_is_chosen_at_run_time():
    final = jax.jit(lambda t1: solve(decay, 0, t1, 1.0, 1.0).ys[0])
    close([final(t1) for t1 in (1.0, -1.0, 0.0)], np.exp([-1, 1, 0]))


# Rule 5: unused outputs are dropped, and everything lowers on every platform.


def loops_after_dce(fn, *args):
    jaxpr = jax.make_jaxpr(fn)(*args).jaxpr
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, True)
    return [repr(equation.params["op"]) for equation in walk(jaxpr.eqns) if equation.primitive.name == "odesolve_loop"]


def test_unused_derivatives_and_loops_are_dropped():
    def final(k):
        return solve(decay, 0, 1, 1.0, k).ys[0]

    assert loops_after_dce(lambda k: (final(k), k)[1], 1.0) == []
    assert loops_after_dce(lambda k: jax.jvp(final, (k,), (k,))[0], 1.0) == ["Run"]
    assert loops_after_dce(lambda k: jax.value_and_grad(final)(k)[0], 1.0) == ["Run"]
    assert loops_after_dce(jax.jacfwd(final), 1.0) == ["RunWithTangents"]
    assert loops_after_dce(jax.grad(final), 1.0) == ["Record", "Derivative"]
    close(jax.jit(lambda k: jax.value_and_grad(final)(k)[0])(1.0), np.exp(-1))


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_export(platform):
    gradient = jax.jit(jax.grad(lambda k: solve(decay, 0, 1, 1.0, k, saveat=ode.SaveAt(ts=[1.0]), throw=False).ys[0]))
    exported = jax.export.export(gradient, platforms=[platform])(1.0)
    assert "callback" not in exported.mlir_module()
    if platform == "cpu":
        close(exported.call(jax.device_put(1.0, jax.devices("cpu")[0])), -np.exp(-1))
    else:
        assert "xla_cpu" not in exported.mlir_module()
        assert "optimization_barrier" not in exported.mlir_module()
