"""Progress meters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir
from tqdm import tqdm

import odesolve as ode
from odesolve._core.callback import callback
from tests.common import close, decay, solve

TEXT = ode.TextProgressMeter(minimum_increase=0.2)


def final(rate, meter=TEXT, t1=1.0, **options):
    return solve(decay, 0, t1, 1.0, rate, progress_meter=meter, **options).ys[0]


def shown(capsys):
    jax.effects_barrier()
    return [float(line.rstrip("%")) for line in capsys.readouterr().out.split()]


@pytest.mark.parametrize("t1", [1.0, -1.0])
def test_text_shows_each_rise(capsys, t1):
    final(1.0, t1=t1, dt0=t1 / 8, controller=ode.ConstantStepSize()).block_until_ready()
    assert shown(capsys) == [0, 25, 50, 75, 100]


@pytest.mark.parametrize(
    ("transform", "rate", "sign"),
    [
        (jax.vmap, np.array([1.0, 2.0, 5.0]), 1),
        (jax.grad, 2.0, -1),
        pytest.param(jax.vmap, np.linspace(1, 5, 300), 1, marks=pytest.mark.slow),
        pytest.param(jax.jacfwd, 2.0, -1, marks=pytest.mark.slow),
        pytest.param(lambda f: jax.jit(jax.vmap(jax.grad(f))), np.array([1.0, 2.0]), -1, marks=pytest.mark.slow),
    ],
)
def test_one_meter_under_a_transform(capsys, transform, rate, sign):
    close(transform(final)(rate), sign * np.exp(-rate))
    first, *middle, last = percentages = shown(capsys)
    assert (first, last) == (0, 100) and middle and (np.diff(percentages) > 0).all()


def test_meter_changes_no_result_and_closes_after_a_failure(capsys):
    # A GPU may fuse the two programs differently.
    close(final(1.0), final(1.0, ode.NoProgressMeter()), 0 if jax.default_backend() == "cpu" else 1e-13)
    capsys.readouterr()
    with pytest.raises(Exception, match="maximum number"):
        final(1.0, max_steps=3)
    assert shown(capsys)[0] == 0


def test_tqdm(capsys):
    close(final(1.0, ode.TqdmProgressMeter(refresh_steps=1)), np.exp(-1))
    assert "100.00%" in capsys.readouterr().err.split("\r")[-1]


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, lambda f: lambda x: jax.vmap(f)(jnp.array([x, 2 * x]))])
def test_a_restyled_bar_inside_another_meter_moves_every_refresh_steps(transform):
    moves = []

    class Bar(tqdm):
        def update(self, n):
            moves.append(self.n + n)
            super().update(n)

    class Restyled(ode.TqdmProgressMeter):
        @staticmethod
        def _init_bar():
            return Bar(total=100)

        def step(self, state, progress):
            return super().step(state, progress)

    transform(lambda rate: final(rate, Restyled(4), dt0=0.1, controller=ode.ConstantStepSize()))(
        1.0
    ).block_until_ready()
    jax.effects_barrier()
    close(moves, [10, 50, 90])


def test_no_meter_means_no_callback():
    def lowered(meter):
        with ode.backend("xla"):
            return jax.jit(lambda rate: final(rate, meter, throw=False)).lower(1.0).as_text()

    assert "callback" in lowered(TEXT) and "callback" not in lowered(ode.NoProgressMeter())


def test_a_users_meter():
    seen = []

    class Counting(ode.AbstractProgressMeter):
        def init(self):
            return jnp.zeros(2)

        def step(self, state, progress):
            return jnp.stack([state[0] + 1, progress])

        def close(self, state):
            jax.debug.callback(lambda x: seen.append(x.tolist()), state)

    def run(rate):
        return final(rate, Counting(), dt0=0.125, controller=ode.ConstantStepSize())

    close([run(1.0), -jax.grad(run)(1.0)], np.exp(-1))
    jax.effects_barrier()
    assert seen == [[8, 1], [8, 1]]


def test_bad_input():
    with pytest.raises(ValueError, match="`minimum_increase`"):
        ode.TextProgressMeter(-1)
    with pytest.raises(ValueError, match="`refresh_steps`"):
        ode.TqdmProgressMeter(0)
    with pytest.raises(ValueError, match="`progress_meter`"):
        final(1.0, ode.TextProgressMeter)


@pytest.mark.parametrize("changed", [None, lambda context: None], ids=["gone", "changed"])
def test_a_callback_does_without_jaxs_direct_form(changed, monkeypatch):
    monkeypatch.setattr(mlir, "emit_python_callback", changed)
    if changed is None:
        monkeypatch.delattr(mlir, "emit_python_callback")
    doubled = jax.jit(lambda x: callback(lambda x: 2 * np.asarray(x), 3, x))
    assert doubled(np.arange(3, dtype=np.uint32)).tolist() == [0, 2, 4]
