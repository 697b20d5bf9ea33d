"""dynamiqs, which subclasses Diffrax's solvers, controllers and meters, against closed forms."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.common import close
from tests.replace.qubit import DT, PULSE_END, RATE, TS

pytestmark = pytest.mark.slow
ADAPTIVE = 1e-5  # Ten times dynamiqs' default tolerances.


@pytest.fixture(scope="module")
def child():
    if importlib.util.find_spec("dynamiqs") is None:
        pytest.skip("dynamiqs is not installed.")
    command, root = [sys.executable, "-m", "tests.replace.qubit"], Path(__file__).parents[2]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600, cwd=root, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.fixture(scope="module")
def found(child):
    return json.loads(child.stdout)


def test_a_batch_of_rabi_oscillations(found):
    close(found["sesolve"], np.cos(np.outer([RATE, 2 * RATE], TS)), ADAPTIVE)


@pytest.mark.parametrize("method", ["Dopri5", "Kvaerno5", "adaptive Rouchon2"])
def test_decay_with_adaptive_steps(found, method):
    close(found[method], np.exp(-RATE * TS), ADAPTIVE)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_decay_with_rouchons_methods(found, order):
    close(found[f"Rouchon{order}"], np.exp(-RATE * TS), DT**order)


def test_the_default_gradient(found):
    close(found["default gradient"], -np.exp(-RATE), ADAPTIVE)


def test_forward_mode_through_the_end_of_a_pulse(found):
    angle = RATE * np.minimum(TS, PULSE_END)
    close(found["Forward"], [np.cos(angle), -RATE * np.sin(angle) * (TS > PULSE_END)], ADAPTIVE)


def test_the_other_gradient_modes_differentiate_eulers_steps(found):
    factor, steps = 1 - RATE * DT, 1 / DT
    close([found["BackwardCheckpointed"], found["Direct"]], -(factor ** (steps - 1)), 1e-12)
    close(found["HigherOrder"], (1 - DT) * factor ** (steps - 2), 1e-12)


def test_the_default_meter_keeps_its_own_style(child):
    assert "100.0% ◆ elapsed" in child.stderr
