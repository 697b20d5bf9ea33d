"""What users store, and the public signatures, written on the public API of the released commit."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np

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
