import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.common import close, decay, reached, solve

LOOSE = ode.PIDController(rtol=1e-5, atol=1e-5)


def expected_times(steps, t0, ts, every, save_t0, save_t1, sign):
    """The layout, from the ends of the accepted steps."""
    end = steps[-1] if len(steps) else t0
    middle = [t for t in ts if len(steps) and sign * t <= sign * end] + (
        list(steps[every - 1 :: every]) if every else []
    )
    times = [t0] * save_t0 + sorted(middle, key=lambda t: sign * t)
    return times + [end] * (save_t1 and (not every or len(steps) % every != 0))


@pytest.mark.parametrize("seed", range(10))
def test_any_mixture_of_ways_to_save(seed):
    rng = np.random.default_rng(seed)
    every, count, max_steps = int(rng.choice([0, 1, 3])), int(rng.choice([0, 1, 9])), int(rng.choice([4, 5, 40]))
    save_t0, save_t1 = bool(rng.integers(2)), bool(rng.integers(2)) or not (every or count)

    @jax.jit
    def run(t0, t1, ts):
        mixed = ode.SubSaveAt(t0=save_t0, t1=save_t1, ts=ts if count else None, steps=every, fn=lambda t, y, _: (t, y))
        saveat = ode.SaveAt(subs={"mixed": mixed, "steps": ode.SubSaveAt(steps=True)})
        return solve(
            decay, t0, t1, jnp.exp(-t0), 1.0, controller=LOOSE, saveat=saveat, max_steps=max_steps, throw=False
        )

    for _ in range(20):
        t0, t1 = rng.uniform(-2, 2, 2)
        sign = np.sign(t1 - t0)
        ts = sign * np.sort(sign * rng.choice([t0, t1, *rng.uniform(*sorted([t0, t1]), 5)], count))
        sol = run(t0, t1, ts)
        steps = np.asarray(sol.ts["steps"][: sol.stats["num_accepted_steps"]])
        times = expected_times(steps, t0, ts, every, save_t0, save_t1, sign)
        (seen, ys), n = sol.ys["mixed"], len(times)
        assert list(sol.ts["mixed"][:n]) == list(seen[:n]) == times
        close(ys[:n], np.exp(-np.array(times)), 1e-3)
        assert np.all(np.concatenate([sol.ts["mixed"][n:], ys[n:]]) == np.inf)
        assert (sol.result == ode.RESULTS.successful) == (steps[-1] == t1)


@pytest.mark.parametrize("solver", [ode.Tsit5(), ode.Dopri8()])
def test_the_ends_are_saved_exactly(solver):
    sol = solve(decay, 0.1, 1.3, 0.7, 1.0, solver=solver, saveat=ode.SaveAt(ts=[0.1, 1.3], t1=True))
    assert (sol.ys[0], sol.ys[1]) == (0.7, sol.ys[2])


def test_save_times_do_not_change_the_steps():
    few, many = (solve(decay, 0, 1, 1.0, 1.0, saveat=ode.SaveAt(ts=np.linspace(0, 1, n))) for n in (2, 1000))
    assert few.stats["num_steps"] == many.stats["num_steps"]
    close(many.ys, np.exp(-many.ts))


@pytest.mark.parametrize("ts", [[0, 1, 1, 2], (0, 1, 1, 2), np.array([0, 1, 1, 2]), jnp.array([0, 1, 1, 2]), range(4)])
def test_forms_of_ts(ts):
    sol = solve(decay, 0, 3, 1.0, 1.0, saveat=ode.SaveAt(ts=ts))
    assert sol.ts.dtype == np.float64
    close(sol.ys, np.exp(-np.array(ts, float)))


def test_last_time_one_rounding_error_over():
    ts = 0.1 * np.arange(4)
    assert ts[-1] > 0.3
    for run in (lambda f: f, jax.jit):
        sol = run(lambda ts: solve(decay, 0, 0.3, 1.0, 1.0, saveat=ode.SaveAt(ts=ts)))(ts)
        assert list(sol.ts) == list(ts)
        close(sol.ys, np.exp(-ts))


def test_fn_may_return_any_dtypes_and_sees_args():
    def fn(t, y, rate):
        return {"rate": rate, "big": y > 0.5, "count": jnp.int32(3), "none": None}

    saveat = ode.SaveAt(t0=True, steps=True, fn=fn)
    sol = solve(decay, 0, 1, 1.0, 2.0, dt0=0.5, controller=ode.ConstantStepSize(), saveat=saveat, max_steps=3)
    assert sol.ys["rate"].tolist() == [2, 2, 2, np.inf]
    assert sol.ys["big"].tolist()[:3] == [True, False, False]
    assert sol.ys["count"].tolist() == [3, 3, 3, np.iinfo(np.int32).max]


def test_no_span():
    subs = [ode.SubSaveAt(t0=True, ts=[2, 2], t1=True), ode.SubSaveAt(steps=True), ode.SubSaveAt(steps=True, t1=True)]
    sol = solve(decay, 2, 2, 5.0, 1.0, saveat=ode.SaveAt(subs=subs), max_steps=2)
    assert [ys.tolist() for ys in sol.ys] == [[5] * 4, [np.inf] * 2, [5, np.inf]]
    assert (sol.stats["num_steps"], sol.result) == (0, ode.RESULTS.successful)


def test_each_member_of_a_batch_has_its_own_rows():
    def run(t1):
        saveat = ode.SaveAt(subs=(ode.SubSaveAt(ts=t1 * jnp.array([0.1, 0.9])), ode.SubSaveAt(steps=True)))
        return solve(decay, 0, t1, 1.0, 1.0, controller=LOOSE, saveat=saveat, max_steps=16)

    ends = jnp.array([3.0, -1.0, 0.0, 0.2])
    batch = jax.vmap(run)(ends)
    for i, t1 in enumerate(ends):
        alone = jax.jit(run)(t1)
        for got, expected in zip(
            jax.tree.leaves((batch.ts, batch.ys)), jax.tree.leaves((alone.ts, alone.ys)), strict=True
        ):
            close(got[i], expected, 1e-6)
        assert batch.stats["num_vf_evals"][i] == alone.stats["num_vf_evals"]


def test_nothing_need_be_saved():
    sol = solve(decay, 0, 1, 1.0, 1.0, saveat=ode.SaveAt())
    assert (sol.ts, sol.ys, sol.interpolation, sol.solver_state, sol.t_reached) == (None, None, None, None, 1)
    thinned = solve(decay, 0, 1, 1.0, 1.0, saveat=ode.SaveAt(steps=99), max_steps=50)
    assert reached(thinned).shape == thinned.ys.shape == (0,)
