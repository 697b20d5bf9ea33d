"""Strong orders, and which solution each method converges to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import odesolve as ode
from tests.common import close, each, name_of
from tests.stochastic.equations import KEYS, equation, growth, tree

ITO = ode.Euler(), ode.ItoMilstein()
STRATONOVICH = (
    *(ode.Heun(), ode.Midpoint(), ode.Ralston(), ode.EulerHeun(), ode.ReversibleHeun(), ode.StratonovichMilstein()),
    *(ode.GeneralShARK(), ode.SlowRK(), ode.SPaRK()),
)
# The strong order on additive, commutative and general noise, or on Langevin dynamics.
ORDERS = {
    "Euler": (1, 0.5, 0.5),
    **dict.fromkeys(("Heun", "Midpoint", "Ralston", "EulerHeun", "ItoMilstein", "StratonovichMilstein"), (1, 1, 0.5)),
    "ReversibleHeun": (1, 0.5, 0.5),
    "SEA": (1,),
    **dict.fromkeys(("SRA1", "ShARK"), (1.5,)),
    **dict.fromkeys(("GeneralShARK", "SPaRK"), (1.5, 1, 0.5)),
    "SlowRK": (1.5, 1.5, 0.5),
}
CASES = [
    (name, noise, order)
    for name, orders in ORDERS.items()
    for noise, order in zip(("additive", "commutative", "general"), orders, strict=False)
] + [("ALIGN", "langevin", 2), ("ShOULD", "langevin", 3), ("QUICSORT", "langevin", 3)]
QUICK = {("ShARK", "additive"), ("SlowRK", "commutative"), ("ItoMilstein", "commutative"), ("QUICSORT", "langevin")}


@functools.cache
def ends(name, noise):
    """The final states of all paths, given where to start and the number of steps."""

    def solve(key, t0, steps):
        terms, y0 = equation(noise, tree(key))
        solution = ode.diffeqsolve(terms, getattr(ode, name)(), t0, 1 - t0, (1 - 2 * t0) / steps, y0)
        return ravel_pytree(solution.ys)[0]

    return jax.jit(jax.vmap(solve, (0, None, None)))


@functools.cache
def reference(is_ito, noise, t0):
    """Far shorter steps of another method, wherever two have the order that it takes."""
    name = "ShOULD" if noise == "langevin" else "ItoMilstein" if is_ito and noise != "additive" else "SlowRK"
    return ends(name, noise)(KEYS, t0, 2048.0)


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "noise", "order"), [pytest.param(*x, marks=() if x[:2] in QUICK else pytest.mark.slow) for x in CASES]
)
def test_strong_order_in_both_directions(name, noise, order):
    steps = np.array([24.0, 48, 96, 192])
    for t0 in (0.0, 1.0):
        exact = reference(isinstance(getattr(ode, name)(), ode.AbstractItoSolver), noise, t0)
        errors = [np.sqrt(np.mean((ends(name, noise)(KEYS, t0, n) - exact) ** 2)) for n in steps]
        observed = -np.polyfit(np.log(steps), np.log(errors), 1)[0]
        # Terms of higher order, such as the drift's, may still lead at these steps.
        assert order - 0.2 < observed < order + 0.75, (t0, errors)


@pytest.mark.native
@each(*ITO, *STRATONOVICH, quick=("Euler", "Heun", "ReversibleHeun", "EulerHeun"))
def test_ito_against_stratonovich_on_geometric_brownian_motion(solver):
    def solve(key):
        path = tree(key, ())
        return jnp.log(ode.diffeqsolve(growth(path), solver, 0, 1, 1e-3, 1.0).ys[0]) - 0.8 * path.evaluate(1)

    rates = jax.vmap(solve)(KEYS[:12])
    close(rates, 0.3 - 0.8**2 / 2 * isinstance(solver, ode.AbstractItoSolver), 0.04)


@pytest.mark.native
@pytest.mark.parametrize(
    ("solver", "noise"),
    [
        (ode.ShARK(), "additive"),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in [
                (ode.SRA1(), "additive"),
                (ode.HalfSolver(ode.SEA()), "additive"),
                (ode.SPaRK(), "commutative"),
                (ode.Heun(), "commutative"),
                (ode.ReversibleHeun(), "additive"),
                (ode.HalfSolver(ode.ItoMilstein()), "commutative"),
                (ode.HalfSolver(ode.SlowRK()), "commutative"),
                (ode.ALIGN(), "langevin"),
                (ode.HalfSolver(ode.QUICSORT()), "langevin"),
            ]
        ),
    ],
    ids=name_of,
)
@pytest.mark.optimised
def test_adaptive_steps_converge(solver, noise):
    @jax.jit
    def error(tolerance):
        def solve(key):
            terms, y0 = equation(noise, tree(key))
            controller = ode.PIDController(0, tolerance, pcoeff=0.1, icoeff=0.3)
            solution = ode.diffeqsolve(terms, solver, 0, 1, None, y0, stepsize_controller=controller, max_steps=None)
            return ravel_pytree(solution.ys)[0]

        return jnp.sqrt(jnp.mean((jax.vmap(solve)(KEYS) - exact) ** 2))

    exact = reference(isinstance(solver, ode.AbstractItoSolver), noise, 0.0)
    loose, tight = error(1e-2), error(3e-4)
    assert tight < min(loose / 4, 0.01)


@pytest.mark.xla
@pytest.mark.parametrize("gamma", [0, 1e-7, 0.999, 1.001, 300])
@each(ode.ALIGN(), ode.ShOULD(), ode.QUICSORT(), quick=("ALIGN",))
def test_langevin_friction_is_exact(solver, gamma):
    """With no potential, the difference between two starts decays deterministically."""

    def end(v0):
        gammas, path = {"x": np.array(float(gamma))}, tree(shape={"x": jax.ShapeDtypeStruct((), float)})
        pull = ode.UnderdampedLangevinDriftTerm(gammas, 1.0, no_potential)
        terms = ode.MultiTerm(pull, ode.UnderdampedLangevinDiffusionTerm(gammas, 1.0, path))
        return np.ravel(jax.tree.leaves(ode.diffeqsolve(terms, solver, 0, 1, 1, ({"x": 0.0}, {"x": v0})).ys))

    close(end(1.0) - end(0.0), [-np.expm1(-gamma) / gamma if gamma else 1, np.exp(-gamma)], 1e-14)


def no_potential(x, args):
    return 0.0


def test_ito_correction_for_many_and_for_complex_channels():
    shape = jax.ShapeDtypeStruct((70,), complex)
    for path, mean_square in ((tree(shape=(70,)), 1), (tree(shape=shape), 0)):
        noise = path.evaluate(0, 0.5)
        terms = ode.MultiTerm(ode.ODETerm(lambda t, y, _: 0), ode.ControlTerm(lambda t, y, _: jnp.diag(y), path))
        y1 = ode.ItoMilstein().step(terms, 0, 0.5, jnp.ones_like(noise), None, None, False)[0]
        close(y1, 1 + noise + (noise**2 - 0.5 * mean_square) / 2, 1e-14)
