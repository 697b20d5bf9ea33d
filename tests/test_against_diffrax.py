"""One program, run with Diffrax and with odesolve."""

import inspect

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest

import odesolve

NEW = {"DOP853", "SSPRK33", "Vern7", "Vern9", "while_loop", "Impulses", "ensemble", "Histogram"}
NEW |= {"AutoSwitch", "BDF", "Radau5", "Rodas4", "Rodas4P", "Rodas5P", "Rosenbrock23", "TRBDF2"}
NEW |= {
    "Verlet",
    "Yoshida4",
    "Yoshida6",
    "KahanLi8",
    "AdditiveCoeffs",
    "GeneralCoeffs",
    "odeint",
    "solve_ivp",
    "backend",
}
NEW |= {"DelayTerm", "ResidualTerm", "replace_diffrax", "solve_bvp", "steady_state"}
PUBLIC = [name for name, value in vars(diffrax).items() if not (name.startswith("_") or inspect.ismodule(value))]
# Arguments whose default is another object than Diffrax's.
OWN_DEFAULTS = {"ImplicitAdjoint": "tags", "ImplicitEuler": "root_finder", "SteadyStateEvent": "norm"}


def parameters(obj):
    signature = inspect.signature(obj.__init__ if inspect.isclass(obj) else obj)
    plain = (int, float, type(None))

    def default(p):
        if OWN_DEFAULTS.get(obj.__name__) == p.name:
            return p.default is not p.empty
        kind = p.default if inspect.isclass(p.default) else type(p.default)
        return p.default if isinstance(p.default, plain) else kind.__name__

    return [(p.name, p.kind, default(p)) for p in signature.parameters.values() if not p.name.startswith("_")]


def test_every_public_name_is_there():
    assert sorted(set(odesolve.__all__) - NEW) == sorted(PUBLIC)


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isclass(getattr(diffrax, name))])
def test_classes_have_diffraxs_bases_attributes_and_methods(name):
    ours, theirs = getattr(odesolve, name), getattr(diffrax, name)
    bases = [base.__name__ for base in theirs.__mro__ if base.__name__ in PUBLIC]
    assert [base for base in bases if not issubclass(ours, getattr(odesolve, base))] == []
    fields = getattr(ours, "__dataclass_fields__", {})
    fields = {*fields, *getattr(ours, "__annotations__", ())}
    # Diffrax sets this one only from an argument that is private.
    for member in {*dir(theirs), *getattr(theirs, "__dataclass_fields__", ())} - {"callback_on_reject"}:
        if not member.startswith("_"):
            assert member in fields or hasattr(ours, member), member
            if inspect.isfunction(method := inspect.getattr_static(theirs, member, None)) and member not in (
                "loop",
                "norm",
            ):
                assert [x[0] for x in parameters(getattr(ours, member))] == [x[0] for x in parameters(method)], member


@pytest.mark.parametrize("name", sorted(set(PUBLIC) - {"RESULTS", "citation_rules"}))
def test_signatures_start_with_diffraxs(name):
    theirs = parameters(getattr(diffrax, name))
    assert parameters(getattr(odesolve, name))[: len(theirs)] == theirs


def test_a_wrapped_solver_counts_as_the_one_inside():
    for lib in (odesolve, diffrax):
        half = lib.HalfSolver(lib.Heun())
        assert isinstance(half, lib.AbstractStratonovichSolver) and not isinstance(half, lib.AbstractItoSolver)


def test_citation(capsys, monkeypatch):
    monkeypatch.setattr(odesolve._api.citation, "citation_rules", [*odesolve.citation_rules, lambda t1: f"% To {t1}"])
    controller = odesolve.PIDController(1e-3, 1e-3, jump_ts=[1.0])
    odesolve.citation(None, odesolve.HalfSolver(odesolve.AutoSwitch()), 0, 7, None, stepsize_controller=controller)
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("Tsitouras", "Steinebach", "Söderlind", "% To 7"))
    assert printed.count("@misc{hairer1993") == 1 and printed.count("{") == printed.count("}")
    for name in odesolve.__all__:
        kind = getattr(odesolve, name)
        if inspect.isclass(kind) and issubclass(kind, odesolve.AbstractSolver) and not name.startswith(("Abs", "Half")):
            odesolve.citation(solver=kind())
            assert "% The method" in capsys.readouterr().out, name


def test_results_keep_their_numbers():
    for name in ("successful", "max_steps_reached", "dt_min_reached", "event_occurred", "max_steps_rejected"):
        assert jax.tree.leaves(getattr(odesolve.RESULTS, name)) == jax.tree.leaves(getattr(diffrax.RESULTS, name))


def forced(t, y, k):
    return {"x": y["v"], "v": jnp.sin(t * t) - k * y["x"]}


def program(lib, solver, controller, saveat, t1=4.0, dt0=0.5, **options):
    solver = lib.HalfSolver(lib.Heun()) if solver == "Half" else getattr(lib, solver)()
    controller = lib.ConstantStepSize() if controller is None else lib.PIDController(1e-4, 1e-4, **controller)
    y0 = {"x": jnp.array([1.0, 2.0]), "v": jnp.zeros(2)}
    return lib.diffeqsolve(
        lib.ODETerm(forced),
        solver,
        0,
        t1,
        dt0,
        y0,
        2.0,
        stepsize_controller=controller,
        saveat=lib.SaveAt(**saveat),
        **options,
    )


TS = np.linspace(0, 4, 7)


@pytest.mark.parametrize(
    ("solver", "controller", "saveat", "options"),
    [
        ("Euler", None, {"ts": TS, "t0": True, "t1": True}, {}),
        ("Heun", None, {"ts": -TS, "steps": 3, "t1": True}, {"t1": -4.0, "dt0": -0.5, "max_steps": 10}),
        ("Midpoint", {}, {"t1": True}, {}),
        ("Ralston", {"dtmax": 0.01}, {"t1": True}, {"t1": 0.555}),
        ("Half", {}, {"steps": True}, {"max_steps": 128}),
        ("Bosh3", {"safety": 0.7, "factormin": 0.6, "factormax": 2.0}, {"ts": TS}, {}),
        ("Dopri5", {"pcoeff": 0.3, "icoeff": 0.4, "dcoeff": 0.1}, {"ts": TS, "steps": True}, {"max_steps": 64}),
        ("Tsit5", {"step_ts": [0.7], "jump_ts": [2.1]}, {"steps": True}, {"max_steps": 64}),
        ("Tsit5", {}, {"ts": TS, "t1": True}, {"max_steps": 6, "throw": False}),
        ("Dopri8", {"error_order": 6}, {"ts": TS, "fn": lambda t, y, k: k * y["x"].sum()}, {}),
    ],
)
def test_same_steps_and_layout(solver, controller, saveat, options):
    ours, theirs = (program(lib, solver, controller, saveat, **options) for lib in (odesolve, diffrax))
    assert {key: ours.stats[key] for key in theirs.stats} == theirs.stats
    assert jax.tree.structure((ours.ts, ours.ys)) == jax.tree.structure((theirs.ts, theirs.ys))
    for got, expected in zip(jax.tree.leaves((ours.ts, ours.ys)), jax.tree.leaves((theirs.ts, theirs.ys)), strict=True):
        # The step sizes agree to single precision. Values at fixed times agree far better.
        is_at_steps = controller is not None and ("steps" in saveat or "throw" in options)
        np.testing.assert_allclose(got, expected, atol=1e-5 if is_at_steps else 1e-9, strict=True)


@pytest.mark.parametrize("solver", ["Heun", "Midpoint", "Ralston", "Bosh3", "Dopri5", "Tsit5", "Dopri8"])
def test_same_step_by_hand(solver):
    def step(lib):
        method, term, y0 = getattr(lib, solver)(), lib.ODETerm(forced), {"x": jnp.ones(2), "v": jnp.zeros(2)}
        return method.step(term, 1.0, 1.5, y0, 2.0, method.init(term, 1.0, 1.5, y0, 2.0), False)[:4]

    ours, theirs = step(odesolve), step(diffrax)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for got, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-13)


ADAPTIVE = [
    name
    for name in PUBLIC
    if inspect.isclass(kind := getattr(diffrax, name))
    and issubclass(kind, diffrax.AbstractAdaptiveSolver | diffrax.AbstractSRK | diffrax.AbstractFosterLangevinSRK)
    and not name.startswith("Abstract")
]


def noise(lib):
    """The libraries draw other samples, so both get the same increments."""

    class Fixed(lib.AbstractBrownianPath):
        t0, t1, levy_area = 0.0, 2.0, lib.SpaceTimeTimeLevyArea

        def evaluate(self, t0, t1=None, left=True, use_levy=False):
            w, h, k = jnp.array([[0.3, -0.2], [0.1, 0.15], [-0.02, 0.03]])
            return lib.SpaceTimeTimeLevyArea(dt=t1 - t0, W=w, H=h, K=k) if use_levy else w

    return Fixed()


def error_estimate(lib, name):
    kind, y0 = getattr(lib, name), jnp.array([1.0, 0.5])
    options = {"solver": lib.Heun()} if name == "HalfSolver" else {}
    if issubclass(kind, lib.AbstractImplicitSolver):
        options = {"root_finder": optx.Newton(1e-12, 1e-12)}
    terms = lib.ODETerm(lambda t, y, _: jnp.cos(t) * y[::-1] - y**2)
    if isinstance(getattr(kind, "tableau", None), lib.MultiButcherTableau):
        terms = lib.MultiTerm(terms, lib.ODETerm(lambda t, y, _: -y))
    elif issubclass(kind, lib.AbstractSRK):
        terms = lib.MultiTerm(terms, lib.ControlTerm(lambda t, y, _: t * jnp.eye(2), noise(lib)))
    elif issubclass(kind, lib.AbstractFosterLangevinSRK):
        drift = lib.UnderdampedLangevinDriftTerm(1.0, 2.0, lambda x, _: x**3)
        terms, y0 = lib.MultiTerm(drift, lib.UnderdampedLangevinDiffusionTerm(1.0, 2.0, noise(lib))), (y0, -y0)
    solver, times = kind(**options), (jnp.array(1.0), jnp.array(1.125))
    return jax.jit(lambda y: solver.step(terms, *times, y, None, solver.init(terms, *times, y, None), False)[1])(y0)


@pytest.mark.parametrize("name", ADAPTIVE)
def test_error_estimates_have_diffraxs_sign(name):
    ours, theirs = (jax.tree.leaves(error_estimate(lib, name)) for lib in (odesolve, diffrax))
    np.testing.assert_array_equal(np.sign(ours), np.sign(theirs), strict=True)
    # The estimate of a stiff method may be damped by (I − γhJ)⁻¹.
    is_damped = name.startswith(("Kvaerno", "Implicit"))
    np.testing.assert_allclose(ours, theirs, rtol=0.3 if is_damped else 1e-4)
