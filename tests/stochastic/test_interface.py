"""SDEs and CDEs under transforms and adjoints, and what is refused."""

import dataclasses

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest

import odesolve as ode
from tests.common import TIGHT, close, each, mesh_of_two, run_in_child
from tests.stochastic.equations import KEY, KEYS, Y0, drift, equation, growth, tree


def grown(parameters, solver, key=KEY, **options):
    return ode.diffeqsolve(growth(tree(key, ()), *parameters), solver, 0, 1, 1 / 512, 1.0, **options).ys[0]


def exact_growth(parameters, is_ito=False, key=KEY):
    rate, volatility = parameters
    return jnp.exp(rate - is_ito * volatility**2 / 2 + volatility * tree(key, ()).evaluate(1))


PARAMETERS = np.array([0.3, 0.5])


@each(ode.ItoMilstein(), ode.SlowRK(), ode.Heun(), ode.ReversibleHeun(), quick=("ItoMilstein",))
def test_derivatives_of_geometric_brownian_motion(solver):
    is_ito = isinstance(solver, ode.AbstractItoSolver)

    def derivatives(fn, *arguments):
        return jax.jacfwd(lambda x: (jax.grad(fn)(x, *arguments),) * 2, has_aux=True)(PARAMETERS)

    (hessian, gradient), (true_hessian, true_gradient) = derivatives(grown, solver), derivatives(exact_growth, is_ito)
    close(gradient, true_gradient, 0.02)
    close(hessian, true_hessian, 0.05)


@pytest.mark.xla
@pytest.mark.native
@pytest.mark.slow
def test_gradient_with_adaptive_steps():
    options = {"stepsize_controller": ode.PIDController(1e-5, 1e-5, pcoeff=0.1, icoeff=0.3), "max_steps": None}
    close(jax.grad(grown)(PARAMETERS, ode.SPaRK(), **options), jax.grad(exact_growth)(PARAMETERS), 0.01)


@pytest.mark.native
@each(ode.ALIGN(), ode.ShOULD(), ode.QUICSORT())
def test_langevin_gradients_match_differences(solver):
    @jax.jit
    def loss(p):
        pull = ode.UnderdampedLangevinDriftTerm(p[0], p[1], lambda x, k: k * jnp.sin(x))
        terms = ode.MultiTerm(pull, ode.UnderdampedLangevinDiffusionTerm(p[0], p[1], tree()))
        return sum(jnp.sum(x**2) for x in ode.diffeqsolve(terms, solver, 0, 1, 0.1, (Y0 * p[2], Y0), p[2]).ys)

    p = np.array([1.2, 0.7, 2.0])
    close(jax.grad(loss)(p), [(loss(p + d) - loss(p - d)) / 2e-6 for d in 1e-6 * np.eye(3)], 1e-6)


@pytest.mark.xla
@each(ode.Heun(), ode.ReversibleHeun(), quick=("ReversibleHeun",))
def test_backsolve_on_a_stratonovich_sde(solver):
    close(jax.grad(grown)(PARAMETERS, solver, adjoint=ode.BacksolveAdjoint()), jax.grad(exact_growth)(PARAMETERS), 0.02)


def test_the_derivative_of_an_expectation_in_time_includes_the_noise():
    """E W(t)² = t."""

    def mean_square(t1):
        term = ode.ControlTerm(
            lambda t, y, _: lx.IdentityLinearOperator(jax.eval_shape(lambda: y)), tree(shape=(40_000,))
        )
        return jnp.mean(ode.diffeqsolve(term, ode.Euler(), 0, t1, 0.25, jnp.zeros(40_000)).ys ** 2)

    close(jax.grad(mean_square)(0.7), 1, 0.05)


@pytest.mark.optimised
def test_lanes_lockstep_and_devices_see_the_same_paths():
    def solve(key):
        terms, y0 = equation("additive", tree(key, area=ode.SpaceTimeLevyArea))
        return ode.diffeqsolve(terms, ode.ShARK(), 0, 1, 0.05, y0, saveat=ode.SaveAt(ts=[0.5, 1]), throw=False).ys

    in_lanes = jax.jit(jax.vmap(solve))(KEYS[:70])
    close(in_lanes[69], solve(KEYS[69]), 1e-6)
    sharded = jax.shard_map(jax.vmap(solve), mesh=mesh_of_two(), in_specs=jax.P("members"), out_specs=jax.P("members"))
    close(in_lanes[:4], jax.jit(sharded)(KEYS[:4]), 1e-6)


@pytest.mark.native
@pytest.mark.slow
def test_ensemble_mean_and_its_gradient():
    def mean(rate):
        def member(key):
            return ode.diffeqsolve(growth(ode.UnsafeBrownianPath((), key), rate, 0.2), ode.Euler(), 0, 1, 0.01, 1.0).ys[
                0
            ]

        return ode.ensemble(member, jax.random.split(KEY, 10_000), reduce="mean")

    close(jax.value_and_grad(mean)(0.3), np.exp(0.3), 0.01)


@pytest.mark.xla
@pytest.mark.native
def test_first_passage_is_on_the_path():
    path, event = tree(shape=()), ode.Event(lambda t, y, args, **_: abs(y) - 0.3, optx.Newton(1e-9, 1e-9))
    solution = ode.diffeqsolve(
        ode.ControlTerm(lambda t, y, _: 1.0, path), ode.Euler(), 0, np.inf, 0.01, 0.0, event=event
    )
    grid = np.arange(101) / 100
    values = np.asarray(jax.vmap(path.evaluate)(grid))
    assert solution.ts[0] <= grid[np.argmax(abs(values) > 0.3)]
    close(abs(np.interp(solution.ts[0], grid, values)), 0.3, 1e-6)


@pytest.mark.slow
def test_single_precision_strict_promotion_and_leaks():
    printed = run_in_child("""
        import jax, jax.numpy as jnp, odesolve as ode
        from tests.stochastic.equations import KEY, growth, tree
        def error(volatility, solver):
            path = tree(KEY, ())
            found = ode.diffeqsolve(growth(path, 0.0, volatility), solver, 0, 1, 0.01, 1.0).ys[0]
            return found - jnp.exp(volatility * path.evaluate(1))
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.checking_leaks():
            for solver in ode.SlowRK(), ode.StratonovichMilstein():
                found = jnp.array(jax.jit(jax.value_and_grad(lambda x: error(x, solver)))(0.2))
                print(found.dtype, bool(abs(found).max() < 5e-3))
    """)
    assert printed.split() == ["float32", "True"] * 2


TS = np.linspace(0, 2, 9)
GENERATOR = np.array([[0.0, 1.0], [-1.0, 0.2]])


@pytest.mark.native
@pytest.mark.parametrize("adjoint", [ode.RecursiveCheckpointAdjoint(), ode.BacksolveAdjoint()], ids=["default", "back"])
@pytest.mark.parametrize("as_ode", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_linear_cde_and_its_gradient(adjoint, as_ode):
    """With commuting fields, the solution is the exponential of the control's increment."""
    data = np.stack([TS, np.sin(3 * TS)], axis=1)
    path = ode.CubicInterpolation(TS, ode.backward_hermite_coefficients(TS, data))

    def solve(weights, t1):
        term = ode.ControlTerm(lambda t, y, args: jnp.outer(GENERATOR @ y, weights), path)
        term, options = term.to_ode() if as_ode else term, {"adjoint": adjoint, "stepsize_controller": TIGHT}
        return ode.diffeqsolve(term, ode.Tsit5(), 0, t1, None, Y0, **options).ys[0, 0]

    def exact(weights, t1):
        return (jax.scipy.linalg.expm(GENERATOR * (weights @ path.evaluate(0, t1))) @ Y0)[0]

    found, expected = (jax.value_and_grad(f, (0, 1))(PARAMETERS, 1.9) for f in (solve, exact))
    close(np.hstack(jax.tree.leaves(found)), np.hstack(jax.tree.leaves(expected)), 1e-5)


@pytest.mark.xla
def test_gradient_in_the_data():
    def solve(data, **options):
        term = ode.ControlTerm(lambda t, y, args: y, ode.LinearInterpolation(TS, data))
        return ode.diffeqsolve(term, ode.Tsit5(), 0, 2, 0.125, 1.0, **options).ys[0]

    close(jax.grad(solve)(TS / 2), np.e * np.array([-1, *[0] * 7, 1]))
    with pytest.raises(ValueError, match="cannot differentiate a term's control"):
        jax.grad(solve)(TS / 2, adjoint=ode.BacksolveAdjoint())


def test_forms_of_the_product():
    y, one, two = {"a": jnp.ones(2), "b": jnp.ones(())}, jnp.array([1.0, 2, 3]), jnp.array([2.0, 5])

    def product(field, control, y=y):
        term = ode.ControlTerm(lambda t, y, args: field, lambda t0, t1: control)
        return np.hstack(jax.tree.leaves(term.vf_prod(0.0, y, None, term.contr(0.0, 1.0))))

    close(product({"a": jnp.eye(2, 3), "b": one}, one), [1, 2, 14])
    close(product({"a": two, "b": two}, {"a": 3.0, "b": two}), [6, 15, 29])
    close(product(lx.DiagonalLinearOperator({"a": two, "b": 2.0}), {"a": two, "b": 3.0}), [4, 25, 6])
    close(product({"a": lx.DiagonalLinearOperator(two), "b": two}, two), [4, 25, 29])
    close(product(1j * two, two, 0j), [29j])
    with pytest.warns(UserWarning, match="deprecated"):
        term = ode.WeaklyDiagonalControlTerm(lambda t, y, args: y, tree())
    close(term.vf_prod(0.0, two, None, two), [4, 25])


def test_a_users_stochastic_tableau():
    class Shifted(ode.AbstractSRK, ode.AbstractStratonovichSolver):
        tableau = ode.StochasticButcherTableau(
            [],
            np.ones(1),
            None,
            np.zeros(0),
            *(ode.AdditiveCoeffs(np.array([a]), b) for a, b in ((0.5, 1), (1, 0), (0, 0))),
            None,
            None,
        )

    terms, y0 = equation("additive", tree())
    close(*(ode.diffeqsolve(terms, solver, 0, 1, 0.1, y0).ys for solver in (Shifted(), ode.SEA())), 1e-12)
    assert Shifted().minimal_levy_area is ode.AbstractSpaceTimeTimeLevyArea
    with pytest.raises(ValueError, match=r"coeffs_w\.a"):
        dataclasses.replace(Shifted.tableau, coeffs_w=ode.AdditiveCoeffs(np.ones(2), 1))


def sde(field, path):
    return ode.MultiTerm(ode.ODETerm(drift), ode.ControlTerm(field, path))


def refusals():
    general, unsafe = equation("general", tree())[0], equation("general", ode.UnsafeBrownianPath((2,), KEY))[0]
    adaptive, back = {"stepsize_controller": TIGHT}, {"adjoint": ode.BacksolveAdjoint()}
    pull, kick = equation("langevin", tree())[0].terms
    pair = {"y0": (Y0, Y0)}
    return [
        (general, ode.ShARK(), {}, "needs additive noise"),
        (unsafe, ode.SPaRK(), {}, "levy_area=SpaceTimeLevyArea"),
        (sde(lambda t, y, _: y, lambda t0, t1: t1 - t0), ode.SPaRK(), {}, "levy_area=SpaceTimeLevyArea"),
        (ode.ODETerm(drift), ode.ItoMilstein(), {}, r"MultiTerm\(drift, diffusion\), but got ODETerm"),
        (ode.MultiTerm(*general.terms[::-1]), ode.EulerHeun(), {}, "in that order"),
        (general, ode.ALIGN(), {}, "UnderdampedLangevinDriftTerm"),
        (ode.MultiTerm(pull, kick), ode.ALIGN(), {}, r"tuple `\(x, v\)`"),
        (ode.MultiTerm(pull, type(kick)(1.0, 1.5, tree())), ode.ALIGN(), pair, "same `gamma` and `u`"),
        (ode.MultiTerm(pull, type(kick)(np.ones(3), 1.5, tree())), ode.Euler(), pair, "`gamma` must broadcast"),
        (equation("langevin", tree(shape=()))[0], ode.Heun(), pair, "`bm` must have the shape"),
        (sde(lambda t, y, _: y, tree()), ode.Euler(), {}, "DiagonalLinearOperator"),
        (sde(lambda t, y, _: Y0, tree()), ode.ShARK(), {}, "DiagonalLinearOperator"),
        (sde(lambda t, y, _: y, tree(shape=(3,))), ode.ReversibleHeun(), {}, r"control, \(3,\)"),
        (general, ode.HalfSolver(ode.Euler()), adaptive, "need not converge"),
        (unsafe, ode.Heun(), adaptive, "cannot be used with adaptive steps"),
        (unsafe, ode.Heun(), back, "UnsafeBrownianPath"),
        (general, ode.Euler(), back, "Itô"),
        (general, ode.Heun(), {"t1": 1.5}, "Widen that interval"),
        (general, ode.Heun(), {"dt0": 1e-6}, "Lower `tol`"),
        (general, ode.Verlet(), {}, r"\(AbstractTerm, AbstractTerm\)"),
        ((ode.ODETerm(drift),) * 2, ode.Verlet(), {}, r"pair `\(q, p\)`"),
    ]


@pytest.mark.parametrize(("terms", "solver", "options", "text"), refusals())
def test_what_does_not_suit_is_named(terms, solver, options, text):
    with pytest.raises(RuntimeError, match=text):
        ode.diffeqsolve(terms, solver, **{"t0": 0, "t1": 1, "dt0": 0.1, "y0": Y0} | options)


def test_a_traced_time_beyond_the_tree_is_a_result():
    result = jax.jit(
        lambda t1: ode.diffeqsolve(growth(tree(shape=())), ode.Euler(), 0, t1, 0.1, 1.0, throw=False).result
    )
    assert result(1.0) == ode.RESULTS.successful and result(1.1) == ode.RESULTS.outside_brownian_tree


def test_warnings():
    terms = growth(tree(shape=()))
    with pytest.warns(UserWarning, match="not marked as converging") as caught:
        ode.diffeqsolve(terms, ode.Bosh3(), 0, 1, 0.5, 1.0)
    with pytest.warns(UserWarning, match="deprecated") as also:
        paired = ode.diffeqsolve(terms.terms, ode.EulerHeun(), 0, 1, 0.5, 1.0)
    assert caught[0].filename == also[0].filename == __file__
    assert paired.ys == ode.diffeqsolve(terms, ode.EulerHeun(), 0, 1, 0.5, 1.0).ys
