"""Subclasses of `VeryChord` that read or build its state, as libraries written on Diffrax do."""

import dataclasses

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest

import odesolve as ode
from odesolve._replace.names import PRIVATE
from tests.common import close

State, NoAux = (PRIVATE["_root_finder._verychord"][name] for name in ("_VeryChordState", "_NoAux"))
USE_STEPSIZE_TOL = PRIVATE["_root_finder._with_tols"]["use_stepsize_tol"]


class Thorough(ode.VeryChord):
    """Makes at least `fewest` corrections, and goes on until one is within the tolerances."""

    fewest: int = 3

    def terminate(self, fn, y, args, options, state, tags):
        done, result = super().terminate(fn, y, args, options, state, tags)
        return done & (state.step >= self.fewest) & (state.diffsize < 1), result


class WithMatrix(ode.VeryChord):
    """Builds the state itself, around a matrix."""

    def init(self, fn, y, args, options, f_struct, aux_struct, tags):
        if "init_state" in options:
            return options["init_state"]
        matrix, unknown = lx.MatrixLinearOperator(jax.jacfwd(NoAux(fn))(y, args)), jnp.array(jnp.inf, y.dtype)
        linear_state = matrix, self.linear_solver.init(matrix, {})
        return State(linear_state, y, unknown, unknown, optx.RESULTS.successful, jnp.array(0))


def second_order_decay(rate, finder, **options):
    """The solution is 1 / (1 + rate t)."""
    term, controller = ode.ODETerm(lambda t, y, rate: -rate * y**2), ode.PIDController(1e-7, 1e-9)
    solver = ode.Kvaerno3(root_finder=finder)
    return ode.diffeqsolve(term, solver, 0, 1, None, 1.0, rate, stepsize_controller=controller, **options)


def after_two_corrections(finder):
    def fn(y, args):
        return y**2 - 2, None

    y = jnp.array([1.5, 1.2])
    state = finder.init(fn, y, None, {}, jax.eval_shape(lambda: y), None, frozenset())
    for _ in range(2):
        y, state, _ = finder.step(fn, y, None, {}, state, frozenset())
    assert finder.init(fn, y, None, {"init_state": state}, None, None, frozenset()) is state
    return state


def test_the_state_holds_what_diffraxs_does():
    ours, theirs = (after_two_corrections(lib.VeryChord(1e-3, 1e-6)) for lib in (ode, diffrax))
    assert [x.name for x in dataclasses.fields(ours)] == [x.name for x in dataclasses.fields(theirs)]
    for name in ("diff", "diffsize", "diffsize_prev", "step"):
        close(getattr(ours, name), getattr(theirs, name), 1e-12)
    close(ours.linear_state[0].as_matrix(), theirs.linear_state[0].as_matrix(), 1e-12)
    assert ours.result == theirs.result


def test_a_subclass_that_reads_the_state_gives_the_value_and_the_gradient():
    finder = ode.with_stepsize_controller_tols(Thorough)()
    found = jax.value_and_grad(lambda rate: second_order_decay(rate, finder).ys[0])(3.0)
    close(found, [1 / 4, -1 / 16], 1e-5)


def test_a_subclass_decides_when_to_stop():
    """It asks for more corrections than `root_find_max_steps` allows."""
    term, solver = ode.ODETerm(lambda t, y, args: -y), ode.ImplicitEuler(root_finder=Thorough(1e-6, 1e-6, fewest=11))
    solution = ode.diffeqsolve(term, solver, 0, 1, 0.5, 1.0, throw=False)
    assert solution.result == ode.RESULTS.nonlinear_max_steps_reached


def test_a_subclass_that_builds_the_state_does_so_once_in_a_step():
    calls = []

    class Counting(WithMatrix):
        def init(self, fn, y, args, options, *rest):
            if "init_state" not in options:
                jax.debug.callback(lambda: calls.append(None))
            return super().init(fn, y, args, options, *rest)

    solution = second_order_decay(3.0, Counting(USE_STEPSIZE_TOL, USE_STEPSIZE_TOL, USE_STEPSIZE_TOL))
    close(solution.ys[0], 1 / 4, 1e-5)
    jax.effects_barrier()
    assert len(calls) == solution.stats["num_steps"]


def test_use_stepsize_tol_stands_for_nothing_else():
    with pytest.raises(ValueError, match=r"`use_stepsize_tol` was given as `.*kappa`"):
        second_order_decay(3.0, Thorough(1e-6, 1e-6, kappa=USE_STEPSIZE_TOL))


def test_corrections_that_are_rounding_errors_have_converged_at_any_rate():
    finder, y = ode.VeryChord(1e-15, 0.0), jnp.ones(2)
    state = eqx.tree_at(
        lambda x: (x.diff, x.diffsize, x.diffsize_prev),
        after_two_corrections(finder),
        (np.finfo(y.dtype).eps * y, jnp.array(0.2), jnp.array(0.05)),
    )
    done, result = finder.terminate(None, y, None, {}, state, frozenset())
    assert done and result == optx.RESULTS.successful
