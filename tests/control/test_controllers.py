import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.common import TIGHT, close, decay, reached, solve

STEPS = ode.SaveAt(steps=True)
CONSTANT = ode.ConstantStepSize()


def clock(t, y, args):
    return 1.0


def constant_steps(t0, t1, dt0, y0=0.0):
    return solve(clock, t0, t1, y0, solver=ode.Euler(), dt0=dt0, controller=CONSTANT, saveat=STEPS)


def test_constant_steps_keep_their_size():
    close(np.diff(reached(constant_steps(0, 1, 0.3)), prepend=0), [0.3, 0.3, 0.3, 0.1], 1e-15)
    close(np.diff(reached(constant_steps(1, 0, -0.3)), prepend=1), [-0.3, -0.3, -0.3, -0.1], 1e-15)


def test_constant_steps_in_float32_far_from_zero():
    sol = constant_steps(*np.float32([10000, 10010, 0.01, 0]))
    assert sol.ts.dtype == sol.ys.dtype == np.float32
    assert (sol.stats["num_steps"], sol.ts[999]) == (1000, 10010)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_dividing_step_leaves_no_sliver(dtype):
    rng = np.random.default_rng(0)
    for _ in range(200):
        t0, span, steps = rng.choice([0, 0.1, -7.3, 100]), rng.uniform(1, 9), rng.integers(1, 2000)
        sol = constant_steps(*(dtype(x) for x in (t0, t0 + span, span / steps, 0)))
        assert sol.stats["num_steps"] == steps


@pytest.mark.parametrize("ts", [[0, 0.25, 0.3, 1], [1, 0.3, 0.25, 0]])
def test_step_to(ts):
    def run(ts):
        return solve(
            decay, ts[0], ts[-1], 1.0, 1.0, solver=ode.Euler(), controller=ode.StepTo(ts), saveat=STEPS, max_steps=3
        )

    def euler(ts):
        return jnp.cumprod(1 - jnp.diff(ts))

    ts = jnp.array(ts)
    assert list(run(ts).ts) == list(ts[1:])
    close(jax.jacrev(lambda ts: run(ts).ys)(ts), jax.jacrev(euler)(ts), 1e-14)


@pytest.mark.parametrize("rate", [1e-9, 1.0, 1e9])
def test_first_step_fits_the_problem(rate):
    sol = solve(decay, 0, 5 / rate, 1.0, np.float64(rate), saveat=STEPS)
    first, second = np.diff(reached(sol)[:2], prepend=0)
    assert 1e-3 < first * rate < 0.3
    assert second >= first
    assert sol.stats["num_rejected_steps"] == 0


@pytest.mark.parametrize("t1", [1e-7, -1e-7])
def test_first_step_never_probes_past_the_end(t1):
    seen = []

    def field(t, y, args):
        jax.debug.callback(seen.append, t)
        return -y

    solve(field, 0, t1, 1.0)
    jax.effects_barrier()
    assert (min(seen), max(seen)) == (min(0, t1), max(0, t1))


def wiggle(t, y, args):
    return -y + jnp.sin(t * t)


def sizes(**options):
    sol = solve(wiggle, 0, 4, 1.0, controller=ode.PIDController(1e-7, 1e-7, **options), saveat=STEPS, throw=False)
    return np.diff(reached(sol), prepend=0), sol


def test_step_limits():
    assert np.isclose(sizes(dtmax=0.01)[0], 0.01).all()
    assert len(sizes(dtmax=0.01)[0]) == 400
    forced, sol = sizes(dtmin=0.15)
    assert sol.result == ode.RESULTS.successful
    close(forced[:-1].min(), 0.15, 1e-12)
    assert sizes(dtmin=0.15, force_dtmin=False)[1].result == ode.RESULTS.dt_min_reached
    slow, _ = sizes(factormax=1.05)
    assert 1.04 < (slow[1:] / slow[:-1]).max() < 1.05 + 1e-9


def two_scales(t, y, args):
    return {"slow": -y["slow"], "fast": jnp.cos(40 * t) * jnp.ones(2)}


@pytest.mark.parametrize(
    "loose",
    [
        {"atol": {"slow": 1e-9, "fast": 1e3}},
        {"atol": {"slow": np.float32(1e-9), "fast": [1e3, 1e3]}},
        {"atol": 1e-9, "norm": lambda error: abs(error["slow"])},
    ],
)
def test_components_can_be_left_uncontrolled(loose):
    y0 = {"slow": 1.0, "fast": np.zeros(2)}
    every, some = (solve(two_scales, 0, 3, y0, controller=c) for c in (TIGHT, ode.PIDController(1e-9, **loose)))
    close(some.ys["slow"], [np.exp(-3)])
    assert some.stats["num_steps"] < every.stats["num_steps"] / 5


def test_array_tolerance_acts_on_its_own_component():
    def steps(atol):
        field = lambda t, y, args: jnp.array([jnp.cos(t), jnp.cos(40 * t)])  # noqa: E731
        return solve(field, 0, 3, np.zeros(2), controller=ode.PIDController(0, atol)).stats["num_steps"]

    assert steps([1e-9, 1.0]) < steps([1.0, 1e-9]) / 5


@pytest.mark.parametrize("sign", [1, -1])
def test_step_ts_are_stepped_to(sign):
    knots = sign * np.array([0.7, 0.2, 0.2, 5.0, -1.0, 0.0, 1.0, *np.linspace(0.8, 0.9, 20)])
    sol = solve(decay, 0, sign, 1.0, 1.0, controller=ode.PIDController(1e-3, 1e-3, step_ts=knots), saveat=STEPS)
    assert set(knots[(sign * knots > 0) & (sign * knots <= 1)]) <= set(reached(sol))
    assert np.all(sign * np.diff(reached(sol)) > 0)


@pytest.mark.parametrize("jump", [0.0, 0.3, 1.0])
@pytest.mark.parametrize(("t0", "t1"), [(-1.0, 1.0), (1.0, -1.0)])
def test_jumps_are_exact_and_differentiable(t0, t1, jump):
    def run(s):
        controller = ode.PIDController(1e-3, 1e-3, jump_ts=jnp.stack([s, s]), step_ts=s[None])
        saveat = ode.SaveAt(t1=True, made_jump=True)
        return solve(switch, t0, t1, 0.0, s, dt0=t1 - t0, controller=controller, saveat=saveat)

    if jump == t0:
        jump -= 1e-3
    sign = np.sign(t1 - t0)
    sol = run(jnp.array(jump))
    close(sol.ys, [sign * (2 * (jump + 1) - (1 - jump))], 1e-14)
    assert (sol.stats["num_rejected_steps"], sol.made_jump) == (0, jump == t1)
    if jump != t1:
        close(jax.grad(lambda s: run(s).ys[0])(jnp.array(jump)), 3 * sign, 1e-14)


def switch(t, y, s):
    return jnp.where(t < s, 2.0, -1.0)


def test_rejected_steps_are_revisited():
    class Rejecting(ode.PIDController):
        def adapt_step_size(self, t0, t1, *args):
            verdict = super().adapt_step_size(t0, t1, *args)
            jax.debug.callback(lambda keep, t: None if keep else rejected.append(float(t)), verdict[0], t1)
            return verdict

    rejected = []
    controller = ode.ClipStepSizeController(Rejecting(1e-9, 1e-9), store_rejected_steps=8)
    sol = solve(wiggle, 0, 4, 1.0, dt0=3.0, controller=controller, saveat=STEPS)
    jax.effects_barrier()
    assert len(rejected) > 2
    assert set(rejected) <= set(reached(sol))
    cramped = ode.ClipStepSizeController(TIGHT, store_rejected_steps=1)
    assert solve(wiggle, 0, 4, 1.0, dt0=3.0, controller=cramped, throw=False).result == ode.RESULTS.max_steps_rejected


class Halving(ode.AbstractAdaptiveStepSizeController):
    """Sees the user's own pytree, and keeps a Python number as its state."""

    rtol: float = 0.0
    atol: float = 1e-8
    norm = staticmethod(lambda error: abs(error["y"]))

    def wrap(self, direction):
        return self

    def init(self, terms, t0, t1, y0, dt0, args, func, error_order):
        return t0 + 1 / abs(func(terms, t0, y0, args)["y"]), 0

    def adapt_step_size(self, t0, t1, y0, y1_candidate, args, y_error, error_order, controller_state):
        keep = self.norm(y_error) < self.atol
        start = jnp.where(keep, t1, t0)
        end = start + jnp.where(keep, 1, 0.5) * (t1 - t0)
        return keep, start, end, False, controller_state + 0.5 * ~keep, ode.RESULTS.successful


@pytest.mark.parametrize("t1", [2.0, -2.0])
def test_own_controller(t1):
    def final(rate):
        field = lambda t, y, rate: {"y": -rate * y["y"]}  # noqa: E731
        sol = solve(
            field, 0, t1, {"y": 1.0}, rate, controller=Halving(), saveat=ode.SaveAt(t1=True, controller_state=True)
        )
        return sol.ys["y"][0], sol

    (value, sol), slope = jax.value_and_grad(final, has_aux=True)(1.0)
    close((value, slope), (np.exp(-t1), -t1 * np.exp(-t1)))
    assert 2 * sol.controller_state == sol.stats["num_rejected_steps"] > 0


def test_controller_by_hand():
    controller, term = ode.PIDController(rtol=0, atol=1), ode.ODETerm(decay)
    end, state = controller.init(term, 0, 9, 1.0, 0.5, 1.0, ode.Tsit5().func, 5)
    keep, start, end, *_ = controller.adapt_step_size(0, end, 1.0, 0.6, None, 2.0**-5, 5, state)
    close((keep, start, end), (True, 0.5, 0.5 + 0.5 * 0.9 * 2), 1e-6)


@pytest.mark.parametrize("controller", [ode.PIDController(1e-9, 1e-9, pcoeff=0.3, icoeff=0.4, jump_ts=[2.0]), CONSTANT])
def test_resuming(controller):
    saveat = ode.SaveAt(t1=True, solver_state=True, controller_state=True, made_jump=True)
    options = {"dt0": 0.01, "controller": controller, "saveat": saveat}
    first = solve(decay, 0, 2, 1.0, 1.0, **options)
    states = {name: getattr(first, name) for name in ("solver_state", "controller_state", "made_jump")}
    close(solve(decay, 2, 3, first.ys[0], 3.0, **options, **states).ys, [np.exp(-5)], 1e-8)
