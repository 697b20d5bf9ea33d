import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest

import odesolve as ode
from tests.common import close, reached, solve
from tests.delays.equations import feedback, feedback_solution

slow = pytest.mark.slow


def term(delays=(1.0,), history=lambda t, args: 1.0, field=lambda t, y, past, args: -past[0]):
    return ode.DelayTerm(field, delays, history)


def test_every_kind_of_saving():
    subs = [ode.SubSaveAt(steps=True), ode.SubSaveAt(t0=True, ts=[1.5], t1=True, fn=lambda t, y, args: 2 * y)]
    saveat = ode.SaveAt(subs=subs, dense=True, integrand=lambda t, y, args: y)
    solution = feedback(1.0, 0.7, 1.0, 1.0, saveat=saveat).trimmed()

    def exact(t):
        return feedback_solution(1.0, 0.7, 1.0, 1.0, t)

    close(solution.ys[0], exact(solution.ts[0]))
    close(solution.ys[1], 2 * exact(solution.ts[1]))
    close(solution.evaluate(ts := np.linspace(0, 3.3, 50)), exact(ts))
    close(solution.integrals[1], exact(0.7) - exact(solution.ts[1] + 0.7))


def test_the_delayed_state_has_the_structure_of_the_state():
    def field(t, y, past, args):
        assert jax.tree.map(jnp.shape, past) == {"a": (3, 2, 2), "b": (3,)}
        assert jax.tree.map(jnp.result_type, past) == jax.tree.map(jnp.result_type, y)
        return {"a": -past["a"][0], "b": 1j * past["b"][2]}

    y0 = {"a": np.arange(4.0).reshape(2, 2), "b": 1 + 0j}
    ys = solve(term([1, 2, 0], lambda t, args: y0, field), 0, 2, y0).ys
    close(ys["a"][0], -0.5 * y0["a"])
    close(ys["b"][0], np.exp(2j))


@slow
def test_an_effect_comes_back():
    """The state falls from 1 at a rate of 1, and is lifted by 1 when it reaches 0.5."""
    event = ode.Event(
        lambda t, y, args, **_: (y - 0.5) * (t < 0.9) - (t >= 0.9) * -1.0,
        optx.Newton(1e-12, 1e-12),
        effect=lambda t, y, args: y + 1,
    )
    solution = feedback(1.0, 1.0, 1.0, 1.0, event=event)
    close(solution.event_ts[0], 0.5)
    close(solution.ys[0], feedback_solution(1.0, 1.0, 1.0, 1.0) + feedback_solution(1.0, 1.0, 0.0, 1.0, 2.8))


@slow
def test_a_jump_of_the_field_comes_back():
    """It is a constant history that begins a delay before the jump, but for the state until then."""
    pulse = ode.ODETerm(lambda t, y, args: jnp.where(t > 0.4, -1.0, 0.0))
    solution = solve(ode.MultiTerm(term(history=lambda t, args: 0), pulse), 0, 3, 0.0, saveat=ode.SaveAt(steps=True))
    ts = reached(solution)
    close(solution.ys[: len(ts)], np.where(ts > 0.4, feedback_solution(1.0, 1.0, 1.0, 1.0, ts - 0.4) - 1, 0))
    assert all(np.min(abs(ts - t)) < 1e-12 for t in (0.4, 1.4, 2.4))


@slow
def test_a_history_with_a_jump():
    def final(delay, onset):
        return solve(term([delay], lambda t, args: jnp.where(t < onset, 0.0, 1.0)), 0, 0.9, 1.0).ys[0]

    value, gradient = jax.value_and_grad(final, (0, 1))(1.0, -0.25)
    close((value, *gradient), (0.85, 1, 1))


@slow
def test_many_delays():
    """The solution is exp(−t)."""
    delays = np.sqrt(np.linspace(0.1, 2, 30))
    mean = term(delays, lambda t, args: jnp.exp(-t), lambda t, y, past, args: -jnp.mean(past * jnp.exp(-delays)))
    close(solve(mean, 0, 5, 1.0).ys[0], np.exp(-5))


def test_a_solve_without_them_has_no_trace_of_the_three_features():
    def size(field, **options):
        return len(str(jax.make_jaxpr(lambda y0: solve(field, 0, 1, y0, **options).ys)(1.0)))

    solution = solve(lambda t, y, args: -y, 0, 1, 1.0)
    assert solution.integrals is solution.ys_error is None
    assert "estimate_result" not in solution.stats
    assert size(lambda t, y, args: -y) < size(lambda t, y, args: -y, estimate_error=True)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: term(1.0), r"`delays` must be a one-dimensional.*`\[delay\]`"),
        (lambda: term([]), "`delays` must be a one-dimensional"),
        (lambda: term([[1.0]]), "`delays` must be a one-dimensional"),
        (lambda: term(history=1.0), "`history`"),
        (lambda: term(field=lambda t, y, args: y), "`vector_field`.*delayed"),
        (lambda: solve(term([-1.0]), 0, 1, 1.0), "`delays` must not be negative or NaN"),
        (lambda: solve(term([np.nan]), 0, 1, 1.0), "`delays` must not be negative or NaN"),
        (lambda: solve(term(lambda t, y, args: y), 0, 1, 1.0), "`delays` must return a one-dimensional"),
        (lambda: solve(term(history=lambda t, args: {"y": 1}), 0, 1, 1.0), "`history` must return"),
        (lambda: solve(term(history=lambda t, args: np.ones(3)), 0, 1, np.ones(2)), "`history` returned shape"),
        (lambda: solve(term(), 1, 0, 1.0), "only be solved forwards"),
        (lambda: solve(term(), 0, 1, 1.0, solver=ode.SemiImplicitEuler()), "SemiImplicitEuler"),
        (lambda: solve(term(), 0, 1, 1.0, solver=ode.ItoMilstein()), "ItoMilstein"),
        (lambda: solve(term(), 0, 1, 1.0, adjoint=ode.BacksolveAdjoint()), "`BacksolveAdjoint`.*`DelayTerm`"),
        (lambda: solve(ode.MultiTerm(term(), term()), 0, 1, 1.0), "one `DelayTerm`"),
        (lambda: solve(term(), 0, 1, np.ones(10**6), max_steps=10**7), "past of a delay equation"),
    ],
)
def test_bad_input_is_named(make, words):
    with pytest.raises((ValueError, MemoryError, eqx.EquinoxRuntimeError), match=words):
        make()


@slow
def test_what_is_known_only_in_the_solve():
    run = jax.jit(lambda delay, t1: feedback(1.0, delay, 1.0, 1.0, t1, throw=False).result)
    assert run(1.0, 1.0) == ode.RESULTS.successful
    assert run(-1.0, 1.0) == run(np.nan, 1.0) == ode.RESULTS.invalid_delays
    assert run(1.0, -1.0) == ode.RESULTS.delay_backwards
    solution = solve(term(lambda t, y, args: [1 - t]), 0, 2, 1.0, throw=False)
    assert solution.result == ode.RESULTS.invalid_delays
    assert 1 <= solution.t_reached < 1.5


@slow
def test_a_past_that_outgrows_its_buffer():
    options = {"solver": ode.Euler(), "controller": ode.ConstantStepSize(), "dt0": 1e-3, "max_steps": None}
    with pytest.raises(eqx.EquinoxRuntimeError, match="outgrew its buffer"):
        solve(term(), 0, 10, np.ones(2048), **options)


@slow
def test_a_long_fixed_step_that_cannot_settle():
    with pytest.raises(eqx.EquinoxRuntimeError, match="longer than a delay"):
        solve(
            term([0.01], field=lambda t, y, past, args: -50 * past[0]),
            0,
            5,
            1.0,
            dt0=1,
            controller=ode.ConstantStepSize(),
        )


@slow
@pytest.mark.filterwarnings("error")
def test_a_history_that_jumps_at_the_start():
    solution = solve(term(history=lambda t, args: jnp.where(t < 0, 0.0, 1.0)), 0, 2.5, 1.0)
    close(solution.ys[0], feedback_solution(1.0, 1.0, 0.0, 1.0, 2.5))
