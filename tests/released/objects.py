"""What users store, and the public signatures, written on the public API of the last release."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import odesolve as ode


def decay(t, y, args):
    return -y


def half_gone(t, y, args, **_):
    return y[0] - 0.5


def refill(*arguments):
    return arguments[-2] + 1


def solution(solver, controller=None, dt0=None, **options):
    saveat = ode.SaveAt(ts=[0.5], t1=True, dense=True, solver_state=True, controller_state=True, made_jump=True)
    options = {"stepsize_controller": controller or ode.PIDController(1e-3, 1e-3), "max_steps": 16} | options
    return ode.diffeqsolve(ode.ODETerm(decay), solver, 0, 1, dt0, jnp.ones(1), saveat=saveat, throw=False, **options)


CLIPPED = ode.ClipStepSizeController(ode.PIDController(1e-3, 1e-3), [0.2], [0.4], store_rejected_steps=2)

# The solver and the options of each stored solution.
SOLUTIONS = {
    "Tsit5": (ode.Tsit5(), {}),
    "clipped": (ode.HalfSolver(ode.Bosh3()), {"controller": CLIPPED}),
    "constant": (ode.Euler(), {"controller": ode.ConstantStepSize(), "dt0": 0.125}),
    "event": (ode.Dopri5(), {"event": ode.Event(half_gone, effect=refill, max_events=2)}),
    "failed": (ode.Heun(), {"max_steps": 1}),
    "BDF": (ode.BDF(), {}),
    "Kvaerno3": (ode.Kvaerno3(), {}),
    "AutoSwitch": (ode.AutoSwitch(), {}),
}


def switching(**options):
    term = ode.ODETerm(lambda t, y, args: jnp.where(t < 0.5, 1.0, 0.0))
    return ode.diffeqsolve(
        term, ode.Tsit5(), 0, 1, None, 0.0, stepsize_controller=ode.PIDController(1e-8, 1e-8), **options
    )


def ivp_result():
    return ode.solve_ivp(decay, (0, 1), [1.0], "RK45", dense_output=True, args=(None,))


def state(t, y, args):
    return y


def lagging(t, y, delayed, args):
    return -delayed[0]


def history(t, args):
    return jnp.ones(1)


def increment(t0, t1):
    return t1 - t0


def halted(t, y, args):
    return jnp.where(t < 0.25, -y, 0.0)


def slowed(t, y, args):
    return jnp.where(y > 0.75, -y, -0.25)


def _dense(term, solver=ode.Bosh3(), integrand=None, **options):
    states = {"solver_state": True, "controller_state": True, "made_jump": True}
    saveat = ode.SaveAt(ts=[0.5], t1=True, dense=True, integrand=integrand, **states)
    options |= {"stepsize_controller": ode.PIDController(1e-4, 1e-4), "max_steps": 16, "saveat": saveat}
    return ode.diffeqsolve(term, solver, 0, 1, None, jnp.ones(1), **options)


def traced_ivp_result():
    def solve(y0):
        return ode.solve_ivp(decay, (0, 1), y0, "RK45", [0.5, 1.0], True, args=(None,), max_steps=8)

    return jax.jit(solve)(jnp.ones(1))


DECAY, DELAYED = ode.ODETerm(decay), ode.DelayTerm(lagging, [0.75], history)

# From format 2 on: how each is made from keywords of `diffeqsolve`, and its exact value at t = 0.5.
FEATURES = {
    "timed_switch": (lambda **x: _dense(ode.ODETerm(halted), **x), np.exp(-0.25)),
    "state_switch": (lambda **x: _dense(ode.ODETerm(slowed), **x), 0.75 - (0.5 + np.log(0.75)) / 4),
    "delay": (lambda **x: _dense(DELAYED, **x), 0.5),
    "integral": (lambda **x: _dense(DECAY, integrand=state, **x), np.exp(-0.5)),
    "nonnegative": (lambda **x: _dense(DECAY, ode.Rodas5P(), nonnegative=True, **x), np.exp(-0.5)),
    "estimate": (lambda **x: _dense(DECAY, estimate_error=True, **x), np.exp(-0.5)),
    "impulse": (lambda **x: _dense(DECAY, impulses=ode.Impulses([0.75], refill), **x), np.exp(-0.5)),
}


def default_ivp_result():
    options = {"args": (None,), "nonnegative": True, "estimate_error": True}
    return ode.solve_ivp(decay, (0, 1), [1.0], dense_output=True, events=half_gone, **options)


def later_settings():
    """Those that format 1 lacks."""
    banded = scipy.sparse.diags([4.0, 1.0], [0, 1], (60, 60), format="csr")
    return [
        ode.AutoSwitch(),
        DELAYED,
        ode.SaveAt(t1=True, integrand=state),
        ode.ODETerm(decay, mass_matrix=banded, jacobian_sparsity=np.eye(60, dtype=bool)),
        ode.VirtualBrownianTree(0, 1, 0.1, (2,), jax.random.PRNGKey(0), ode.SpaceTimeLevyArea),
        ode.ControlTerm(state, increment),
        ode.MultiTerm(DECAY, ode.ControlTerm(state, ode.LinearInterpolation(jnp.arange(3.0), jnp.ones(3)))),
        ode.CubicInterpolation(jnp.arange(3.0), ode.backward_hermite_coefficients(jnp.arange(3.0), jnp.ones(3))),
        ode.Histogram(jnp.arange(3.0)),
        ode.ForwardMode(),
        ode.DirectAdjoint(),
    ]


def public_values():
    """Every public class and function, by its name."""
    return {name: value for name in ode.__all__ if callable(value := getattr(ode, name))}


def settings():
    """Solvers, controllers and the other arguments of a solve."""
    kinds = [getattr(ode, name) for name in SOLVERS.split()]
    return [
        *(kind(stiff=ode.Rodas5P()) if kind is ode.AutoSwitch else kind() for kind in kinds),
        ode.HalfSolver(ode.Euler()),
        ode.PIDController(np.float64(1e-3), jnp.array([1e-6, 1e-7]), pcoeff=0.3, dtmax=0.5),
        ode.PIDController(1e-3, 1e-6, jump_ts=[1.0, 2.0]),
        CLIPPED,
        ode.ConstantStepSize(),
        ode.StepTo([0.0, 0.5, 1.0]),
        ode.ODETerm(decay, mass_matrix=np.eye(2)),
        ode.SaveAt(subs=[ode.SubSaveAt(ts=[0.5]), ode.SubSaveAt(steps=2)], dense=True),
        ode.Event([half_gone, ode.steady_state_event(1e-3, 1e-3)], direction=False, effect=[refill, None]),
        ode.Impulses([0.5], refill),
        ode.DiscreteTerminatingEvent(half_gone),
        ode.SteadyStateEvent(1e-3, 1e-3),
        ode.NoProgressMeter(),
        ode.TextProgressMeter(0.1),
        ode.TqdmProgressMeter(5),
        ode.RecursiveCheckpointAdjoint(4),
        ode.BacksolveAdjoint(solver=ode.Tsit5()),
        ode.LinearInterpolation(jnp.arange(3.0), jnp.ones(3)),
    ]


SOLVERS = """
ALIGN AutoSwitch BDF Bosh3 DOP853 Dopri5 Dopri8 Euler EulerHeun GeneralShARK Heun ImplicitEuler ItoMilstein KahanLi8
KenCarp3 KenCarp4 KenCarp5 Kvaerno3 Kvaerno4 Kvaerno5 LeapfrogMidpoint Midpoint QUICSORT Radau5 Ralston ReversibleHeun
Rodas4 Rodas4P Rodas5P Rosenbrock23 SEA SPaRK SRA1 SSPRK33 SemiImplicitEuler ShARK ShOULD Sil3 SlowRK
StratonovichMilstein TRBDF2 Tsit5 Verlet Vern7 Vern9 Yoshida4 Yoshida6
"""


def _parameters(fn):
    """Each as `name`, `*name` if it is only a keyword, and with `=` and any plain default if it has one."""

    def text(x):
        is_plain = x.default is None or type(x.default) in (bool, int, float, str)
        default = "" if x.default is x.empty else f"={x.default!r}" if is_plain else "="
        return {x.KEYWORD_ONLY: "*", x.VAR_POSITIONAL: "...", x.VAR_KEYWORD: "**"}.get(x.kind, "") + x.name + default

    return [text(x) for x in inspect.signature(fn).parameters.values()]


def signatures():
    """Of every public function, constructor and method."""
    found = {}
    for name in ode.__all__:
        value = getattr(ode, name)
        found[name] = _parameters(value) if inspect.isfunction(value) else []
        for member in dir(value) if inspect.isclass(value) and value is not ode.RESULTS else ():
            if (member == "__init__" or not member.startswith("_")) and inspect.isfunction(
                fn := getattr(value, member)
            ):
                found[f"{name}.{member}"] = _parameters(fn)
    return found


def result_numbers():
    """What a stored result holds."""
    return {name: int(jax.tree.leaves(member)[0]) for name, member in ode.RESULTS._name_to_item.items()}
