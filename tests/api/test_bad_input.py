"""Each error names the argument, and comes before anything is solved."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from odesolve import ODETerm, PIDController, SaveAt
from tests.common import TIGHT


def field(value):
    return {"terms": ODETerm(lambda t, y, args: value)}


def pid(*args, **kwargs):
    return {"stepsize_controller": PIDController(*args, **kwargs)}


GOOD = {"terms": ODETerm(lambda t, y, args: y), "solver": ode.Tsit5(), "t0": 0, "t1": 1, "dt0": 0.1, "y0": np.ones(3)}
BAD = [
    (lambda: {"dt0": 0}, "`dt0` must be nonzero.*dt0 = 0.0"),
    (lambda: {"dt0": np.nan}, "`dt0`"),
    (lambda: {"dt0": -0.1}, "`dt0`.*sign"),
    (lambda: {"dt0": None}, "`dt0` is None.*PIDController"),
    (lambda: {"dt0": 1j}, "`dt0` must be a real scalar"),
    (lambda: {"t0": "0"}, "`t0` must be a real scalar"),
    (lambda: {"t1": np.ones(2)}, "`t1`.*vmap"),
    (lambda: {"t1": np.inf, "max_steps": None}, "`t1` is infinite"),
    (lambda: {"t0": np.float32(1e9), "t1": 1e9 + 1}, "same number in float32"),
    (lambda: pid(-1e-3, 1e-3), "`rtol`.*rtol = -0.001"),
    (lambda: pid(1e-3, np.array([1e-3, -1, 1e-3])), "`atol`"),
    (lambda: pid(0, 0), "`rtol` and `atol`"),
    (lambda: pid([0, 1, 1], [0, 1, 1]), "both zero"),
    (lambda: pid(1e-3, np.nan), "`atol`"),
    (lambda: pid(None, 1e-3), "`rtol` must hold real numbers"),
    (lambda: pid(1e-3, np.ones(2)), r"`atol` must broadcast to `y0`, of shape \(3,\)"),
    (lambda: pid(1e-3, {"b": 1.0}) | {"y0": {"a": 1.0}}, "`atol` must be a number or mirror `y0`"),
    (lambda: pid(1, 1, dtmax=-1), "`dtmax`"),
    (lambda: pid(1, 1, dtmin=2, dtmax=1), "`dtmin` must not exceed"),
    (lambda: pid(1, 1, safety=2), "`safety`"),
    (lambda: pid(1, 1, factormin=1), "`factormin`"),
    (lambda: pid(1, 1, norm=lambda x: x), "`norm` must return a scalar"),
    (lambda: pid(1, 1, jump_ts=[np.nan]), "`jump_ts`"),
    (lambda: pid(1, 1) | {"solver": ode.Euler()}, "error estimate.*HalfSolver"),
    (lambda: {"stepsize_controller": PIDController}, r"`stepsize_controller`.*Write `PIDController\(...\)`"),
    (lambda: {"stepsize_controller": ode.StepTo([0, 1])}, "`dt0` must be None"),
    (lambda: {"stepsize_controller": ode.StepTo([0, 2]), "dt0": None}, "end at `t1`"),
    (lambda: {"stepsize_controller": ode.StepTo([0, 0.6, 0.5, 1]), "dt0": None}, "monotonic"),
    (lambda: {"stepsize_controller": TIGHT, "controller_state": 1.0}, "`controller_state`"),
    (lambda: {"saveat": SaveAt(ts=[0, np.nan])}, "`saveat.ts`"),
    (lambda: {"saveat": SaveAt(ts=[0.5, 0.25])}, "`saveat.ts`.*sorted"),
    (lambda: {"saveat": SaveAt(ts=[0.5, 1.001])}, "`saveat.ts` must lie between"),
    (lambda: {"saveat": SaveAt(ts=np.zeros((2, 2)))}, "`ts` must be a one-dimensional"),
    (lambda: {"saveat": SaveAt(ts=0.5)}, "`ts` must be a one-dimensional"),
    (lambda: {"saveat": SaveAt(ts=["a"])}, "`ts` must hold real numbers"),
    (lambda: {"saveat": SaveAt(t1=2.5)}, "`t1` must be True or False"),
    (lambda: {"saveat": SaveAt(steps=-1)}, "`steps`"),
    (lambda: {"saveat": SaveAt(t1=True, fn=lambda *_: "y")}, "`fn` must return"),
    (lambda: {"saveat": SaveAt(subs=[SaveAt(t1=True)])}, "`subs`"),
    (lambda: {"saveat": np.linspace(0, 1, 20)}, r"`saveat`.*SaveAt\(ts=times\)"),
    (lambda: {"saveat": SaveAt(steps=True), "max_steps": None}, "`max_steps` must not be None"),
    (lambda: {"saveat": SaveAt(steps=True), "max_steps": 10**12}, "`max_steps=1000000000000`.*GiB"),
    (lambda: {"saveat": SaveAt(dense=True), "max_steps": 10**9, "y0": np.ones(10**4)}, "`max_steps=1000000000`"),
    (lambda: {"max_steps": -1}, "`max_steps`.*-1"),
    (lambda: {"max_steps": 2.5}, "`max_steps`"),
    (lambda: {"solver": ode.Tsit5}, r"`solver`.*Write `Tsit5\(...\)`"),
    (lambda: {"solver": "RK45"}, r"`solver`.*Tsit5\(\)"),
    (lambda: {"adjoint": ode.RecursiveCheckpointAdjoint(0)}, "`checkpoints`"),
    (lambda: {"adjoint": ode.DirectAdjoint}, "`adjoint`"),
    (lambda: {"event": object()}, "`event`"),
    (lambda: {"terms": lambda t, y, args: y}, r"`terms`.*ODETerm\(vector_field\)"),
    (lambda: {"terms": (GOOD["terms"],) * 2}, "MultiTerm"),
    (lambda: {"terms": ODETerm(3)}, "`vector_field`"),
    (lambda: {"terms": ODETerm(lambda t, y: y)}, r"`vector_field`.*\(t, y, args\)"),
    (lambda: {"y0": {"a": "one"}}, r"`y0\['a'\]`"),
    (lambda: field(np.ones(2)), r"shape \(2,\) for `y0`, which has shape \(3,\)"),
    (lambda: field(np.ones((3, 1))), r"shape \(3, 1\)"),
    (lambda: field(None), "`return` missing"),
    (lambda: field({"b": 1.0}) | {"y0": {"a": 1.0}}, "structure of `y0`"),
    (lambda: field(1j), r"complex.*Make `y0` complex"),
]


@pytest.mark.parametrize(("change", "words"), BAD, ids=[words for _, words in BAD])
@pytest.mark.parametrize("throw", [True, False])
def test_bad_input(change, words, throw):
    with pytest.raises(ValueError, match=words):
        ode.diffeqsolve(**GOOD | change(), throw=throw)


def test_a_list_state_used_as_an_array():
    with pytest.raises(TypeError, match=r"jnp\.array\(y0\)"):
        ode.diffeqsolve(**GOOD | {"terms": ODETerm(lambda t, y, args: -y), "y0": [1.0, 2.0]})


def test_a_batch_too_large_for_memory():
    def steps(y0):
        return ode.diffeqsolve(**GOOD | {"y0": y0}, saveat=SaveAt(steps=True), max_steps=10**7).ys

    with pytest.raises(ValueError, match=r"batch of 100,000 loops.*`max_steps`"):
        jax.vmap(steps)(jnp.ones(100_000))
