"""A new kind of discontinuity is a `Source` in the solve's list, and needs no change to the step."""

import jax
import jax.numpy as jnp
import pytest

import odesolve as ode
from odesolve._driver import binding
from odesolve._driver.parts import Parts
from odesolve._events.source import Change, Source
from tests.common import close, solve


class Floor(Source):
    """A ball bounces where its height changes sign. The state is whether it has just landed."""

    name, searches, changes_state = "floor", True, True

    def __init__(self, level):
        self.level = level

    def init(self, y0):
        return jnp.array(False)

    def margins(self, mode, t, y):
        return y[0][:1] - self.level

    def crossed(self, state, arrival):
        lands = arrival.root >= 0
        return jnp.where(arrival.accepted, lands, state), Change(state_jumps=lands)

    def effect(self, mode, t, y):
        return [jnp.where(mode, y[0] * jnp.array([1.0, -1]), y[0])]


class Kick(Source):
    """It stops the ball at a known time. The state counts 0 before that, 1 while the kick is pending, and 2 after."""

    name, changes_state = "kick", True

    def __init__(self, time):
        self.time = time

    def init(self, y0):
        return jnp.int32(0)

    def next_time(self, state, step, y0):
        return jnp.where(state == 0, self.time, jnp.inf), jnp.int32(0)

    def crossed(self, state, arrival):
        is_due = arrival.accepted & (arrival.due >= 0)
        return state + (is_due | (arrival.accepted & (state == 1))), Change(state_jumps=is_due)

    def effect(self, mode, t, y):
        return [jnp.where(mode == 1, y[0] * jnp.array([1.0, 0]), y[0])]


def bounced(level):
    landing = jnp.sqrt(2 * (1 - level))
    return level + landing * (2 - landing) - (2 - landing) ** 2 / 2


def kicked(time):
    return 1 - time**2 / 2 - (2 - time) ** 2 / 2


@pytest.mark.parametrize(("kind", "exact"), [(Floor, bounced), (Kick, kicked)])
def test_values_and_derivatives_through_a_new_source(monkeypatch, kind, exact):
    sources = Parts.sources
    monkeypatch.setattr(Parts, "sources", lambda self: [*sources(self), kind(self._problem.args)])

    def height(p):
        return solve(lambda t, y, p: jnp.stack([y[1], -1]), 0, 2, jnp.array([1.0, 0]), p).ys[0, 0]

    close(jax.value_and_grad(height)(0.3), jax.value_and_grad(exact)(0.3))


def test_a_delay_that_is_due_after_a_switch_has_cut_the_step():
    """y′ = 1 until y is 0.6 and 2 from then on. z′ = y(t − 1), where y was −5 before the start."""

    def field(t, y, past, args):
        return jnp.stack([jnp.where(y[0] < 0.6, 1.0, 2.0), past[0, 0]])

    term = ode.DelayTerm(field, [1.0], lambda t, args: jnp.array([-5.0, 0]))
    close(solve(term, 0, 1.5, jnp.zeros(2), dt0=1.4).ys[0], [2.4, -5 + 0.125])


def test_events_that_fire_together_at_the_end():
    def times():
        events = [lambda t, y: t - 1, lambda t, y: 2 * (t - 1)]
        return ode.solve_ivp(lambda t, y: -y, (0, 1), [1.0], "RK45", [1.0], events=events).t_events

    for found in times(), jax.jit(times)():
        close([x[0] for x in found], 1)
        assert all(jnp.sum(x < jnp.inf) == 1 for x in found)


@pytest.mark.parametrize(
    "solver",
    [ode.Tsit5(), *(pytest.param(x, marks=pytest.mark.slow) for x in (ode.Vern7(), ode.AutoSwitch(), ode.BDF()))],
)
def test_no_part_of_a_step_reads_the_field_outside_its_context(solver, monkeypatch):
    """The arrays that stand for the switches' levels are spoilt, so that to read them would change the solve."""

    def solved():
        def field(t, y, k):
            return jnp.array([y[1], jnp.where(t < 1, 400, -k) * y[0] - 1e4 * y[1]])

        saveat = ode.SaveAt(ts=[0.5, 2], integrand=lambda t, y, k: (t > 0.3) * y[0])
        found = solve(field, 0, 2, jnp.ones(2), 3.0, solver=solver, saveat=saveat, max_steps=None)
        return jax.tree.leaves((found.ys, found.integrals, found.stats))

    def spoilt(field, t0):
        hold = released(field, t0)
        return hold._replace(window=0 * t0 + jnp.full(2, jnp.nan), levels=jax.tree.map(jnp.ones_like, hold.levels))

    expected, released = solved(), binding.released
    monkeypatch.setattr(binding, "released", spoilt)
    for x, y in zip(solved(), expected, strict=True):
        close(x, y, 1e-13)
