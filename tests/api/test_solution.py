"""Printing, trimming and plotting a `Solution`, and the warning of too tight a tolerance."""

import functools
import warnings

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import odesolve as ode
from tests.common import close, decay, reached, solve, spiral, spiral_solution

plt.switch_backend("agg")


@functools.cache
def stepped(**saved):
    return solve(spiral, 0, 2, jnp.array([1.0, 0.0]), saveat=ode.SaveAt(**saved or {"steps": True}))


@functools.cache
def batch():
    saveat = ode.SaveAt(t0=True, steps=True)
    return jax.vmap(lambda rate: solve(decay, 0, 1, 1.0, rate, saveat=saveat, throw=False))(np.array([1, 5, np.nan]))


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_summary():
    text, steps = repr(stepped()), int(stepped().stats["num_accepted_steps"])
    assert text == str(stepped()) and len(text.splitlines()) == 4
    assert all(x in text for x in ("reached t = 2", f"{steps} in use", f"{steps} accepted", "float64[4096, 2]"))
    assert "shape (3,), of which 1 failed" in repr(batch())
    assert "not yet computed" in repr(jax.eval_shape(stepped))


def test_trimmed():
    solution = stepped().trimmed()
    np.testing.assert_array_equal(solution.ts, reached(stepped()))
    close(solution.ys, spiral_solution(solution.ts))
    assert batch().trimmed().ys.shape == (3, 1 + batch().stats["num_accepted_steps"].max())
    with pytest.raises(ValueError, match="`trimmed` needs known values"):
        jax.jit(ode.Solution.trimmed)(stepped())


def test_trimmed_with_parts_and_events_backwards():
    subs = {"steps": ode.SubSaveAt(steps=True), "times": ode.SubSaveAt(ts=[1.5, 0.5], fn=lambda t, y, _: (t, y))}
    event = ode.Event(lambda t, y, args, **_: t - 1)
    solution = solve(decay, 2, 0, 1.0, 1.0, saveat=ode.SaveAt(subs=subs), event=event).trimmed()
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((solution.ts, solution.ys, solution.event_ys)))
    close(solution.ys["times"], [[1.5], [np.exp(0.5)]])
    assert [line.get_label() for line in solution.plot().lines] == ["steps", "times.0", "times.1"]
    close(solution.plot("steps").lines[0].get_xdata(), solution.ts["steps"])


@pytest.mark.parametrize("saved", [{}, {"dense": True}])
def test_plots_draw_the_solution(saved):
    solution = stepped(**saved)
    first, second = solution.plot().lines
    assert (first.get_label(), second.get_label()) == ("y[0]", "y[1]")
    close(np.c_[first.get_ydata(), second.get_ydata()], spiral_solution(first.get_xdata()))
    close(np.hypot(*solution.plot("phase").lines[0].get_data()), 1)
    ends, sizes = solution.plot("steps").lines[0].get_data()
    close(np.cumsum(sizes), ends)
    assert len(sizes) == solution.stats["num_accepted_steps"]


def test_plot_takes_axes_components_style_and_batches():
    ax = plt.subplot()
    assert stepped().plot(components=["y[1]"], ax=ax, color="red") is ax
    assert [(line.get_label(), line.get_color()) for line in ax.lines] == [("y[1]", "red")]
    close(batch().plot().lines[1].get_ydata()[-1], np.exp(-5))


def test_plot_says_what_it_needs():
    for solution, arguments, words in [
        (stepped(), ["orbit"], "`kind`"),
        (stepped(), ["phase", [0, 5]], "`components`"),
        (batch(), ["phase"], "two or three"),
        (stepped(t1=True), [], "no path"),
        (stepped(t1=True), ["steps"], r"steps=True"),
    ]:
        with pytest.raises(ValueError, match=words):
            solution.plot(*arguments)
    assert not plt.get_fignums()


def test_one_warning_of_a_tolerance_beyond_the_precision():
    def run(rtol):
        return solve(decay, 0, 1, 1.0, 1.0, controller=ode.PIDController(rtol, 1e-6))

    with jax.enable_x64(False), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(1e-6)
        assert not caught
        run(1e-10)
    (warning,) = caught
    assert "jax_enable_x64" in str(warning.message) and warning.filename.endswith("common.py")
