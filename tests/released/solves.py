"""A spread of solves, written on the public API of the last release."""

import jax
import jax.numpy as jnp
import optimistix as optx

import odesolve as ode


def pendulum(t, y, k):
    return jnp.stack([y[1], -k * jnp.sin(y[0]) - 0.1 * y[1] + 0.3 * jnp.cos(t)])


def relaxation(t, y, k):
    return jnp.stack([y[1], 20 * k * ((1 - y[0] ** 2) * y[1] - y[0])])


def switched(t, y, k):
    return pendulum(t, y, k) + jnp.where(t < k, 1.0, 0.0)


def constrained(t, y, k):
    return jnp.stack([-y[1], y[1] + y[1] ** 3 - k * y[0] - jnp.where(t < 1, 1.0, 0.5)])


def pid(**options):
    return ode.PIDController(1e-5, 1e-6, **options)


class Cautious(ode.PIDController):
    def adapt_step_size(self, t0, t1, *others):
        keep, start, end, *rest = super().adapt_step_size(t0, t1, *others)
        return keep, start, start + 0.8 * (end - start), *rest


class Wrapped(ode.Bosh3):
    def step(self, *arguments):
        return super().step(*arguments)


def bounce(k):
    return ode.Event(lambda t, y, k: y[0] - 0.2, direction=False, effect=lambda t, y, k: y * jnp.stack([1, -0.7 * k]))


def doses(k):
    return ode.Impulses(jnp.stack([k, 0.4, 2.5]), lambda i, t, y, k: y + 0.1 * k * (i + 1))


def noise(k):
    path = ode.VirtualBrownianTree(0, 3, 1e-3, (2,), jax.random.key(0), levy_area=ode.SpaceTimeLevyArea)
    return ode.MultiTerm(ode.ODETerm(pendulum), ode.ControlTerm(lambda t, y, k: 0.1 * k * jnp.eye(2), path))


STIFF, DAE = ode.ODETerm(relaxation), ode.ODETerm(constrained, mass_matrix=[1, 0])
CONSTANT = {"stepsize_controller": ode.ConstantStepSize(), "dt0": 0.125}

# For each, what differs from Tsit5 on the pendulum, as a function of the parameter.
SOLVES = {
    "Tsit5": lambda k: {},
    "backwards": lambda k: {"t0": 3 * k, "t1": 0.0},
    "PI": lambda k: {"stepsize_controller": pid(pcoeff=0.3, icoeff=0.4, dtmax=0.4), "solver": ode.Dopri5()},
    "dtmin": lambda k: {"stepsize_controller": pid(dtmin=0.5)},
    "DOP853": lambda k: {"solver": ode.DOP853()},
    "HalfSolver": lambda k: {"solver": ode.HalfSolver(ode.Bosh3())},
    "own solver": lambda k: {"solver": Wrapped(), "impulses": doses(k)},
    "own controller": lambda k: {"stepsize_controller": Cautious(1e-5, 1e-6, step_ts=[1.0], jump_ts=[2.0])},
    "constant": lambda k: CONSTANT | {"dt0": 0.1 * k, "solver": ode.Heun()},
    "StepTo": lambda k: {"stepsize_controller": ode.StepTo(jnp.stack([0, 0.5, k, 2, 3]))},
    "jump_ts": lambda k: {
        "terms": ode.ODETerm(switched),
        "stepsize_controller": pid(jump_ts=k[None], step_ts=jnp.stack([k / 2, 2.0])),
    },
    "revisited": lambda k: {
        "stepsize_controller": ode.ClipStepSizeController(pid(), store_rejected_steps=8),
        "dt0": 2.0,
    },
    "stop": lambda k: {"event": ode.Event(lambda t, y, k: y[0] + 0.1 * k, optx.Newton(1e-9, 1e-9))},
    "boolean": lambda k: CONSTANT | {"event": ode.Event([lambda t, y, k: y[0] < 0, lambda t, y, k: y[0] - 9])},
    "effect": lambda k: {"event": bounce(k), "solver": ode.Vern7()},
    "impulses": lambda k: {"impulses": doses(k), "event": bounce(k)},
    "constant impulses": lambda k: CONSTANT | {"impulses": doses(k), "event": bounce(k)},
    "Rodas5P": lambda k: {"terms": STIFF, "solver": ode.Rodas5P()},
    "Radau5": lambda k: {"terms": STIFF, "solver": ode.Radau5()},
    "BDF": lambda k: {"solver": ode.BDF(), "impulses": doses(k)},
    "Kvaerno5": lambda k: {"terms": STIFF, "solver": ode.Kvaerno5()},
    "TRBDF2": lambda k: {"solver": ode.TRBDF2()},
    "HalfSolver, stiff": lambda k: {"solver": ode.HalfSolver(ode.Rodas4())},
    "AutoSwitch": lambda k: {
        "terms": ode.ODETerm(lambda t, y, k: 1e4 * k * jnp.exp(-6 * t) * (jnp.cos(8 * t) - y)),
        "solver": ode.AutoSwitch(),
    },
    "DAE": lambda k: {"terms": DAE, "solver": ode.Rodas4P(), "stepsize_controller": pid(jump_ts=[1.0])},
    "ShARK": lambda k: CONSTANT | {"terms": noise(k), "solver": ode.ShARK()},
}


# The call fixes the steps of these, so their values cannot change.
FIXED = ("constant", "StepTo", "boolean", "constant impulses", "ShARK")
_WORK = ("num_steps", "num_vf_evals", "num_jacobian_evals", "num_factorisations", "num_newton_iterations")


def observe(name, **changes):
    """The values and work of a solve, and its gradient."""

    def run(k):
        given = {"terms": ode.ODETerm(pendulum), "solver": ode.Tsit5(), "t0": 0.0, "t1": 3.0, "dt0": None}
        given |= {"stepsize_controller": pid(), "saveat": ode.SaveAt(ts=jnp.array([1.1]), t1=True), "max_steps": 1000}
        given |= {"adjoint": ode.RecursiveCheckpointAdjoint(control_sensitivities=False)}
        sol = ode.diffeqsolve(**given | SOLVES[name](k) | changes, y0=jnp.array([1.0, 0.0]), args=k)
        return sol.ys.sum(), (sol.ys, {x: n for x, n in sol.stats.items() if x in _WORK})

    gradient, (ys, work) = jax.jit(jax.grad(run, has_aux=True))(1.3)
    return {"ys": ys.tolist(), "gradient": float(gradient), "work": {x: int(n) for x, n in work.items()}}


def with_reference(name):
    """What `observe` gives, and the same from a solve whose tolerances are a million times tighter."""
    observed = tight = observe(name)
    if name not in FIXED:
        controller = ode.PIDController(1e-11, 1e-12, jump_ts=[1.0] if name == "DAE" else None)
        tight = observe(name, solver=ode.Radau5(), stepsize_controller=controller, dt0=None, max_steps=10**5)
    return observed | {"reference": {x: tight[x] for x in ("ys", "gradient")}}
