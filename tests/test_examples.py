"""The examples and the manual's code run, and print the right answers."""

import re
import sys
from decimal import Decimal
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.integrate

from tests.common import run_in_child

ROOT = Path(__file__).parents[1]


def run_example(name):
    return run_in_child(f"import runpy; runpy.run_path('examples/{name}.py', run_name='__main__')", timeout=300)


def test_lynx_hare_finds_scipys_optimum():
    fitted = "α = 0.540159, β = 0.027165, γ = 0.796386, δ = 0.023695, H = 34.6024, L = 5.8445"
    same_print(run_example("lynx_hare").splitlines(), [fitted, "sum of squares = 2.018661"])


def test_neural_ode_learns():
    first, *_, held_out = map(float, re.findall(r"loss (\S+)", run_example("neural_ode")))
    assert held_out < first / 100


def test_batch():
    printed = run_example("batch")
    assert re.findall(r"y\(1\) = (\S+)", printed) == ["-0.50000", "1.00000", "9.00000"]
    assert re.search(r"collapsed.* t = 0\.(49999|50000)", printed)


@pytest.mark.slow
def test_two_processes_match_one():
    found = np.array(re.findall(r"(\d) process.*mean (\S+), derivative (\S+)", run_example("two_processes")), float)
    mean = np.exp(-np.linspace(0, 2, 10_001)).mean()
    np.testing.assert_allclose(found, [[2, 3 * mean, mean], [1, 3 * mean, mean]], rtol=1e-9)
    np.testing.assert_allclose(*found[:, 1:], rtol=1e-11)


@pytest.mark.slow
def test_repeated_doses_recovers_the_truth():
    fitted, true = np.array(re.findall(r"fitted (\S+), true (\S+)", run_example("repeated_doses")), float).T
    assert len(fitted) == 4
    np.testing.assert_allclose(fitted, true, rtol=0.03)


@pytest.mark.slow
def test_bouncing_ball_finds_the_best_angle():
    """Without drag the range is v² sin 2θ (1 + e + e²) / g. Drag lowers it and the best angle."""
    still, dragged = np.array(re.findall(r"at (\S+)°, .* at (\S+) m", run_example("bouncing_ball")), float)
    np.testing.assert_allclose(still, [45, 244 / 9.81], rtol=1e-4)
    assert (dragged < still).all()


@pytest.mark.slow
def test_option_greeks_match_black_and_scholes():
    simulated, exact = np.array(
        re.findall(r"price (\S+), delta (\S+), vega (\S+)", run_example("option_greeks")), float
    )
    np.testing.assert_allclose(simulated, exact, rtol=0.025)  # Four standard errors.


@pytest.mark.slow
def test_neural_cde_learns():
    error, guessing = map(float, re.findall(r"error ([\d.]+)", run_example("neural_cde"))[-2:])
    assert error < guessing / 4


@pytest.mark.slow
def test_network_rates_recovers_the_truth():
    """The data have no noise, so the misfit and the error are both zero at the rates that made them."""
    guess, fit = np.array(re.findall(r"misfit (\S+), .* rates (\S+)%", run_example("network_rates")), float)
    assert fit[0] < guess[0] / 10_000
    assert fit[1] < 1 and guess[1] > 20


@pytest.mark.slow
def test_periodic_orbit_has_the_published_period():
    """The values are from Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I, section I.16."""
    amplitude, period, along, across = map(float, re.findall(r"\d\.\d+", run_example("periodic_orbit")))
    np.testing.assert_allclose([amplitude, period], [2.00861986087484, 6.66328685932313], rtol=1e-10)
    np.testing.assert_allclose(along, 1, rtol=1e-7)
    assert 0 < across < 1


@pytest.mark.slow
def test_lyapunov_exponents_sum_to_the_divergence():
    """The exponents are those quoted from Sprott (2003). A finite run is near them, but its sum is exact."""
    *exponents, total, _ = map(float, re.findall(r"-?\d+\.\d+", run_example("lyapunov")))
    np.testing.assert_allclose(exponents, [0.9056, 0, -14.5723], atol=0.015)
    np.testing.assert_allclose(total, -(10 + 1 + 8 / 3), atol=1e-5)


@pytest.mark.slow
def test_learn_delay_recovers_the_truth():
    fitted, true = np.array(re.findall(r"fitted (\S+), true (\S+)", run_example("learn_delay")), float).T
    assert len(fitted) == 2
    np.testing.assert_allclose(fitted, true, rtol=0.01)


@pytest.mark.slow
def test_signalling_fit_loses_no_gradient():
    printed = run_example("signalling_fit")
    assert re.search(r"\b0 of \d{3,} gradients failed", printed)
    assert float(re.search(r"rates: (\S+)%", printed)[1]) < 0.1


@pytest.mark.slow
def test_slider_crank_conserves_its_energy():
    """After a quarter of a turn the slider moves as fast as the crank's pin: J + m r² = J / 0.95²."""
    flywheel = float(re.search(r"of (\S+) kg", run_example("slider_crank"))[1])
    np.testing.assert_allclose(flywheel, 2 * 0.1**2 / (0.95**-2 - 1), rtol=1e-5)


@pytest.mark.slow
def test_steady_dosing_returns_to_its_trough():
    def kinetics(t, y, capacity):
        return -0.8 * y[0], (0.8 * y[0] - capacity * y[1] / (4 + y[1])) / 45

    found = np.array(re.findall(r"capacity (\S+) .* dose (\S+)", run_example("steady_dosing")), float)
    assert len(found) == 3
    for capacity, dose in found:
        start = [dose / -np.expm1(-0.8 * 12), 10]
        end = scipy.integrate.solve_ivp(kinetics, (0, 12), start, args=(capacity,), rtol=1e-10).y[1, -1]
        np.testing.assert_allclose(end, 10, rtol=1e-6)


@pytest.mark.slow
def test_optimal_control_has_the_cost_and_the_slopes_that_scipy_finds():
    def effort(duration, gravity):
        def extremal(t, y):
            return [y[1], -y[3] - gravity * np.sin(y[0]), gravity * np.cos(y[0]) * y[3], -y[2]]

        t = np.linspace(0, duration, 9)
        guess = np.outer([np.pi / duration, 0, 0, 0], t)
        sol = scipy.integrate.solve_bvp(extremal, lambda a, b: [*a[:2], b[0] - np.pi, b[1]], t, guess, tol=1e-8).sol
        return scipy.integrate.fixed_quad(lambda t: sol(t)[3] ** 2 / 2, 0, duration, n=100)[0]

    slopes = [(effort(3 + a, 1 + b) - effort(3 - a, 1 - b)) / 2e-4 for a, b in 1e-4 * np.eye(2)]
    found = np.array(re.findall(r"-?\d+\.\d+", run_example("optimal_control")), float)
    np.testing.assert_allclose(found, [effort(3, 1), *slopes], atol=2e-6)


def test_every_example_is_run():
    assert {x.stem for x in ROOT.glob("examples/*.py")} == set(
        re.findall(r'example\("(\w+)"', Path(__file__).read_text())
    )


PAGES = [x for x in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in x.read_text()]


@pytest.mark.parametrize(
    "page", [PAGES[0], *(pytest.param(x, marks=pytest.mark.slow) for x in PAGES[1:])], ids=lambda x: x.stem
)
def test_code_in_the_manual(page, tmp_path):
    """A page's blocks run as one program. What they print stands in comments, or in a block of output."""
    if page.stem == "from-diffrax" and sys.version_info < (3, 12):
        pytest.skip("sbmlode needs Python 3.12.")
    code, expected = [f"import os, odesolve; os.chdir({str(tmp_path)!r})"], []
    code += ["import jax; jax.config.update('jax_platforms', 'cpu')"] * (page.stem == "backends")
    for kind, text in re.findall(r"```(python|output)\n(.*?)```", page.read_text(), re.S):
        code += [text] * (kind == "python")
        expected += re.findall(r"print\(.*\)  # (.*)", text) if kind == "python" else text.splitlines()
    assert expected
    same_print(run_in_child("\n".join(code), 300).splitlines(), expected)


def same_print(lines, expected):
    """On an accelerator a float may round the other way in its last digit, and a count of steps may differ a little."""
    if jax.default_backend() == "cpu":
        assert lines == expected
    (words, numbers), (expected_words, written) = (
        (re.sub(r"[\s\d.+-]", "", text), re.findall(r"-?\d+\.?\d*(?:e[+-]?\d+)?", text))
        for text in map("\n".join, (lines, expected))
    )
    assert words == expected_words
    for number, text in zip(map(Decimal, numbers), written, strict=True):
        unit = Decimal(10) ** Decimal(text).as_tuple().exponent
        assert abs(number - Decimal(text)) <= (unit if "." in text else abs(Decimal(text)) / 20)
