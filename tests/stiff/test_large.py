"""Networks and PDEs as people write them, with no word about sparsity."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.sparse
from jax.experimental.sparse import BCOO

import odesolve as ode
from benchmarks import diffusion
from benchmarks.kinetics import network
from odesolve._api import structure
from odesolve._native.readiness import may_be_native
from odesolve._tracing.jaxprs import walk
from tests.common import close, each, paired, solve

slow = pytest.mark.slow
MODEL, CONTROLLER = network(90, "local"), ode.PIDController(1e-7, 1e-10)
TS = np.array([0.01, 1.0])
DIRECTION = MODEL.rates * np.cos(np.arange(len(MODEL.rates)))


def by_scipy(rates):
    options = {"t_eval": TS, "args": (rates, np), "rtol": 1e-11, "atol": 1e-13}
    return scipy.integrate.solve_ivp(MODEL.f, (0, 1), MODEL.y0, "LSODA", **options).y.T


def loss_of(ys):
    return (MODEL.weights[:2] * ys**2).sum()


@pytest.fixture(scope="module")
def reference():
    """The states, and the loss's derivative along `DIRECTION`."""
    more, less = (loss_of(by_scipy(MODEL.rates + h * DIRECTION)) for h in (1e-4, -1e-4))
    return by_scipy(MODEL.rates), (more - less) / 2e-4


def states(solver, rates, field=MODEL.f, **options):
    return solve(
        field, 0, 1, MODEL.y0, rates, solver=solver, controller=CONTROLLER, saveat=ode.SaveAt(ts=TS), **options
    ).ys


def largest_array(fn, *args):
    """In the program and in its loops."""
    equations = list(walk(jax.make_jaxpr(fn)(*args).eqns))
    loops = [x.params["op"].program for x in equations if x.primitive.name == "odesolve_loop"]
    inner = walk(x for program in loops for jaxpr in program.jaxprs for x in jaxpr.eqns)
    return max(v.aval.size for x in inner for v in (*x.invars, *x.outvars))


@each(ode.BDF(), ode.Rodas5P(), ode.Radau5(), ode.Kvaerno5(), quick=["BDF"])
def test_a_network_and_its_gradient(solver, reference):
    def loss(rates):
        return loss_of(ys := states(solver, rates)), ys

    gradient, ys = jax.grad(loss, has_aux=True)(MODEL.rates)
    close(ys, reference[0], 2e-5, 1e-8)
    close(gradient @ DIRECTION, reference[1], 1e-4)


@slow
def test_forward_mode_and_second_derivatives_of_a_network(reference):
    def along(h):
        return loss_of(states(ode.BDF(), MODEL.rates + h * DIRECTION))

    close(jax.jacfwd(along)(0.0), reference[1], 1e-4)
    values = [loss_of(by_scipy(MODEL.rates + h * DIRECTION)) for h in (-3e-3, 0, 3e-3)]
    close(jax.jacfwd(jax.grad(along))(0.0), np.diff(values, 2)[0] / 9e-6, 2e-3)


@slow
def test_a_batch_of_networks_and_its_gradients(reference):
    batch = jax.vmap(jax.value_and_grad(lambda rates: loss_of(states(ode.BDF(), rates))))
    values, gradients = batch(np.stack([2 * MODEL.rates, MODEL.rates]))
    close(values, [loss_of(by_scipy(2 * MODEL.rates)), loss_of(reference[0])], 1e-5)
    close(gradients[1] @ DIRECTION, reference[1], 1e-4)


class Model(eqx.Module):
    matrix: jax.Array
    first: jax.Array
    second: jax.Array
    rates: jax.Array

    def __call__(self, t, y, args):
        y1 = jnp.append(y, 1)
        return self.matrix @ (self.rates * y1[self.first] * y1[self.second])


def forms(model):
    parts = model.first, model.second, model.rates
    return {
        "closed over": (model.f, model.rates),
        "a module": (Model(*map(jnp.asarray, (model.stoichiometry, *parts))), None),
        "in args": (lambda t, y, args: Model(*args)(t, y, None), (model.stoichiometry.astype(int), *parts)),
        "BCOO": (Model(BCOO.fromdense(model.stoichiometry), *parts), None),
    }


@pytest.mark.skipif(not may_be_native(), reason="Elsewhere the product stays dense.")
@pytest.mark.parametrize("form", forms(MODEL))
@each(ode.BDF(), ode.Kvaerno3(), quick=["BDF"])
def test_no_dense_matrix_is_formed(form, solver):
    model = network(600, "local")
    field, args = forms(model)[form]
    size = largest_array(lambda y0: solve(field, 0, 1, y0, args, solver=solver).ys, model.y0)
    assert size < 600**2 / 4


@slow
@pytest.mark.parametrize("form", ["in args", "BCOO"])
def test_each_form_gives_the_same_states(form, reference, monkeypatch):
    monkeypatch.setattr(structure, "_LARGEST_SHARED", 0)
    field, args = forms(MODEL)[form]
    close(states(ode.BDF(), args, field), reference[0], 2e-5, 1e-8)


def shuffled_dae(side, order):
    """u′ = −u + φ and 0 = u − Lφ, with its equations in this order, and its solution at t = 1 from ones."""
    line = scipy.sparse.diags([-1.0, 2, -1], [-1, 0, 1], (side, side))
    laplacian, eye = scipy.sparse.kronsum(line, line).toarray(), np.eye(side**2)
    matrix, mass = np.block([[-eye, eye], [eye, -laplacian]])[order], np.diag(np.repeat([1.0, 0], side**2))[order]
    u = scipy.linalg.expm(np.linalg.inv(laplacian) - eye) @ np.ones(side**2)
    return matrix, mass, np.r_[u, np.linalg.solve(laplacian, u)]


@paired(solver=[ode.BDF(), ode.Radau5(), ode.Rodas5P(), ode.BDF()], which=["constraints", "all"])
def test_the_equations_of_a_dae_may_come_in_any_order(solver, which):
    random = np.random.default_rng(0)
    order = random.permutation(128) if which == "all" else np.r_[:64, 64 + random.permutation(64)]
    matrix, mass, expected = shuffled_dae(8, order)
    term = ode.ODETerm(lambda t, y, k: k * matrix @ y, mass_matrix=mass if which == "all" else np.diag(mass))
    close(solve(term, 0, 1, np.ones(128), jnp.array(1.0), solver=solver).ys[0], expected, 1e-5)


def heat(size):
    matrix = scipy.sparse.diags([1.0, -2, 1], [-1, 0, 1], (size, size), format="csc") * (size + 1) ** 2
    mode = np.sin(np.pi * np.arange(1, size + 1) / (size + 1))
    return matrix, mode, np.exp(-0.4 * ((size + 1) * np.sin(np.pi / 2 / (size + 1))) ** 2) * mode


@pytest.mark.xla
@pytest.mark.optimised
def test_the_default_method_on_a_large_stiff_system_with_a_sparse_jac():
    matrix, mode, expected = heat(20_000)
    result = ode.solve_ivp(lambda t, y: matrix @ y, (0, 0.1), mode, jac=matrix, t_eval=[0.1], rtol=1e-6, atol=1e-9)
    close(result.y[:, 0], expected, 1e-4, 1e-7)
    assert result.nlu < 100


@slow
def test_a_sparse_jac_of_a_function_that_is_called_back_may_gain_entries():
    (matrix, mode, expected), calls = heat(20_000), []

    def fun(t, y):
        calls.append(t)
        return matrix @ y

    def jac(t, y):
        return matrix if t > 0 else scipy.sparse.diags(matrix.diagonal())

    with pytest.warns(UserWarning, match="calls back"):
        result = ode.solve_ivp(fun, (0, 0.1), mode, "BDF", jac=jac, t_eval=[0.1], rtol=1e-6, atol=1e-9)
    close(result.y[:, 0], expected, 1e-4, 1e-7)
    assert len(calls) < 1000


@slow
@pytest.mark.parametrize("kind", [BCOO.from_scipy_sparse, scipy.sparse.csr_array], ids=["BCOO", "SciPy"])
def test_a_jacobian_given_as_a_sparse_matrix(kind):
    matrix, mode, expected = heat(300)
    own, given = BCOO.from_scipy_sparse(matrix), kind(matrix)
    term = ode.ODETerm(lambda t, y, _: own @ y, jacobian=lambda t, y, _: given)
    close(solve(term, 0, 0.1, mode, solver=ode.Rodas5P()).ys[0], expected, 1e-6)


@slow
def test_a_network_in_numpy_with_the_default_method(reference):
    result = ode.solve_ivp(MODEL.f, (0, 1), MODEL.y0, t_eval=TS, args=(MODEL.rates, np), rtol=1e-7, atol=1e-10)
    close(result.y.T, reference[0], 2e-5, 1e-8)
    assert 0 < result.nlu < result.nfev / 10  # A Rosenbrock method factorises in every step.


def test_a_mildly_stiff_pde_stays_explicit():
    y0, options = diffusion.gray_scott_start(), {"t_eval": [1000], "args": (None, np)}
    result = ode.solve_ivp(diffusion.gray_scott, (0, 1000), y0, **options)
    expected = scipy.integrate.solve_ivp(diffusion.gray_scott, (0, 1000), y0, rtol=1e-8, atol=1e-8, **options)
    close(result.y, expected.y, 0, 0.02)
    assert result.nlu == 0


@slow
def test_auto_switch_goes_stiff_rather_than_run_out_of_steps():
    def stats(max_steps):
        options = {"controller": ode.PIDController(1e-3, 1e-6), "max_steps": max_steps}
        return solve(
            diffusion.gray_scott, 0, 1000, diffusion.gray_scott_start(), solver=ode.AutoSwitch(), **options
        ).stats

    assert stats(4096)["num_stiff_steps"] == 0 < stats(300)["num_stiff_steps"]


@slow
@pytest.mark.optimised
def test_auto_switch_goes_matrix_free_where_there_is_no_pattern():
    u0 = np.cos(2 * np.pi * np.arange(50_000) / 50_000)
    with pytest.warns(UserWarning, match="no preconditioner"):
        sol = solve(lambda t, u, _: -1e6 * jnp.mean(u) - u, 0, 1, u0 + 1, solver=ode.AutoSwitch())
    close(sol.ys[0], u0 / np.e, 1e-5, 1e-6)
    assert sol.stats["num_stiff_steps"] > 0


@slow
@pytest.mark.optimised
def test_a_cube_whose_full_factors_would_be_too_dear():
    wave = np.cos(2 * np.pi * np.arange(40) / 40)
    u0, rate = np.einsum("i,j,k", wave, wave, wave), 12 * np.sin(np.pi / 40) ** 2

    def final(k):
        def field(t, u, k):
            return k * (sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in range(3)) - 6 * u)

        return solve(field, 0, 10, u0, k, solver=ode.BDF(), controller=ode.PIDController(1e-6, 1e-6)).ys[0, 0, 0, 0]

    close(jax.value_and_grad(final)(1.0), np.exp(-10 * rate) * np.array([1, -10 * rate]), 1e-4)


@slow
def test_a_sparse_solve_can_be_exported():
    matrix, mode, expected = heat(100)
    run = jax.jit(
        lambda y0: solve(lambda t, y, _: matrix.toarray() @ y, 0, 0.1, y0, solver=ode.BDF(), throw=False).ys[0]
    )
    close(jax.export.export(run)(mode).call(mode), expected, 1e-6)


@pytest.mark.parametrize(("size", "is_shared"), [(60, True), pytest.param(130, False, marks=slow)])
def test_small_graphs_share_a_solve_and_large_ones_do_not_whatever_came_before(size, is_shared):
    traces, random, y0 = [], np.random.default_rng(0), np.linspace(0, 1, size)

    def field(t, y, args):
        traces.append(None)
        return y[args["partners"]] - y * args["counts"]

    def compiles(partners):
        before, args = len(traces), {"partners": partners, "counts": random.integers(1, 9, size)}
        ys = solve(field, 0, 1, y0, args, solver=ode.Rodas4()).ys
        close(ys[0], scipy.linalg.expm(np.eye(size)[partners] - np.diag(args["counts"])) @ y0)
        return len(traces) > before

    graphs = [random.permutation(size) for _ in range(4)]
    assert [compiles(graphs[i]) for i in (0, 0, 1, 2, 3, 0)] == [True, False, *[not is_shared] * 3, False]


@pytest.mark.parametrize(
    ("species", "scale"), [(6, 1), pytest.param(80, 1, marks=slow), pytest.param(80, 1.5, marks=slow)]
)
def test_a_matrix_of_orders_where_species_are_absent(species, scale):
    """Each species decays by itself, and two in three start at zero."""
    orders, y0 = np.zeros((species, species)), 1.0 * (np.arange(species) % 3 == 0)
    orders[np.arange(species), np.arange(species)] = np.where(y0, scale, 1)

    def final(rate):
        field = lambda t, y, _: -rate * jnp.prod(y**orders, axis=1)  # noqa: E731
        return solve(field, 0, 1, y0, solver=ode.Rodas5P()).ys[0].sum() / y0.sum()

    def exact(rate):
        return jnp.exp(-rate) if scale == 1 else (1 + rate / 2) ** -2

    close(jax.value_and_grad(final)(2.0), jax.value_and_grad(exact)(2.0))
    assert species < 48 or largest_array(final, 2.0) < species**2 or not may_be_native()


def finite_elements(size):
    """Linear ones for the heat equation, with a last, algebraic component that copies the middle one."""
    line, x = scipy.sparse.diags([1.0, -2, 1], [-1, 0, 1], (size, size)), np.arange(1, size + 1) / (size + 1)
    mass = scipy.sparse.block_diag([line / 6 + scipy.sparse.eye(size), [[0]]])
    value = -4 * np.sin(np.pi / 2 / (size + 1)) ** 2

    def field(t, y, rate):
        return jnp.append(rate * size**2 * jnp.diff(jnp.pad(y[:-1], 1), 2), y[size // 2] - y[-1])

    def solution(rate):
        u = np.sin(np.pi * x) * jnp.exp(0.1 * rate * size**2 * value / (1 + value / 6))
        return jnp.append(u, u[size // 2])

    return field, mass, solution


@paired(solver=[ode.BDF(), ode.Rodas5P(), ode.Radau5()], is_sparse=[True, False])
def test_a_mass_matrix_that_is_mostly_zero(solver, is_sparse):
    field, mass, solution = finite_elements(600)
    term = ode.ODETerm(field, mass_matrix=mass if is_sparse else mass.toarray())

    def final(rate):
        return solve(term, 0, 0.1, solution(0.0).at[-1].set(5), rate, solver=solver).ys[0]

    values, slopes = jax.jvp(solution, (1.0,), (1.0,))
    close(final(1.0), values, 1e-6)
    assert largest_array(final, 1.0) < 600**2 / 4
    if not is_sparse:
        close(jax.grad(lambda rate: final(rate).sum())(1.0), slopes.sum(), 1e-5)


@slow
@pytest.mark.optimised
def test_a_mass_matrix_that_could_not_be_dense():
    field, mass, solution = finite_elements(100_000)
    result = ode.solve_ivp(field, (0, 0.1), solution(0.0), t_eval=[0.1], args=(1.0,), mass_matrix=mass, rtol=1e-6)
    close(result.y[:, 0], solution(1.0), 1e-4)
    with pytest.raises(ValueError, match=r"dense `mass_matrix`.*stays sparse only if"):
        ode.ODETerm(field, mass_matrix=1j * mass)


@slow
@pytest.mark.parametrize("checkpoints", [None, 11])
def test_a_gradient_with_no_limit_on_its_steps(checkpoints, reference):
    options = {"max_steps": None, "adjoint": ode.RecursiveCheckpointAdjoint(checkpoints)}
    found = jax.grad(lambda rates: loss_of(states(ode.BDF(), rates, **options)))(MODEL.rates)
    close(found @ DIRECTION, reference[1], 1e-4)
