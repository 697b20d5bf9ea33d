"""Outside `jit`, a solve sees a plain object as it is now."""

import dataclasses
import datetime
import enum
import functools
import gc
import logging
import types
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.interpolate

import odesolve as ode
from tests.common import close, solve
from tests.core.test_recompilation import no_compilation


def final(field, args=None):
    return solve(field, 0, 1, 1.0, args, solver=ode.Bosh3(), dt0=0.01, controller=ode.ConstantStepSize()).ys[0]


def rate_of(model):
    return model.k


class Plain:
    def __init__(self, k=1.0):
        self.k = k

    def rhs(self, t, y, args):
        return -self.k * y


class Everything:
    """Its rate is the product of numbers that are kept in many ways."""

    shared = 1.0

    def __init__(self):
        self.array, self.table, self.part = np.ones(3), {"a": [1.0]}, Plain()
        self.options, self.on_device, self._hidden = types.SimpleNamespace(gain=1.0), jnp.ones(()), 1.0
        self.slots, self.fn, self.log = Slots(), jnp.cos, logging.getLogger("model")

    @property
    def hidden(self):
        return self._hidden

    def __call__(self, t, y, args):
        self.log.debug("called")
        rate = self.shared * self.array[1] * self.table["a"][0] * rate_of(self.part) * self.options.gain
        return -rate * self.on_device * self.hidden * self.slots.value * self.fn(0.0) * y


class Slots:
    __slots__ = ("value",)

    def __init__(self):
        self.value = 1.0


def test_every_way_of_changing_it(monkeypatch):
    model = Everything()
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(Everything, "shared", 1.1),
        lambda: model.array.fill(1.1),
        lambda: model.table["a"].insert(0, 1.1),
        lambda: setattr(model.part, "k", 1.1),
        lambda: setattr(model.options, "gain", 1.1),
        lambda: setattr(model, "on_device", jnp.array(1.1)),
        lambda: setattr(model, "_hidden", 1.1),
        lambda: setattr(model.slots, "value", 1.1),
        lambda: setattr(model, "fn", lambda x: 1.1),
    ]
    for count, change in enumerate(changes):
        change()
        close(final(model), np.exp(-(1.1**count)), 1e-6)
        with no_compilation():
            final(model)


class Level(enum.Enum):
    LOW, HIGH = 1.0, 2.0


class Inverse:
    def __init__(self, value):
        self._value = value

    def __rtruediv__(self, other):
        return other * self._value


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (Level, lambda x: x.value),
        (lambda k: datetime.timedelta(seconds=k), lambda x: x.total_seconds()),
        (lambda k: slice(k), lambda x: np.ones(4)[x].sum()),
        (lambda k: scipy.interpolate.CubicSpline([0, 1], [k, k]), lambda x: float(x(0.5))),
        (lambda k: jax.jit(lambda: k), lambda x: x()),
        (Inverse, lambda x: 1 / x),
    ],
    ids=["enum", "timedelta", "slice", "spline", "jitted", "operator"],
)
def test_every_kind_of_attribute(make, read):
    class Model(Plain):
        def rhs(self, t, y, args):
            return -read(self.k) * y

    close(final((model := Model(make(1))).rhs), np.exp(-1), 1e-6)
    model.k = make(2)
    close(final(model.rhs), np.exp(-2), 1e-6)
    with no_compilation():
        final(model.rhs)


@dataclasses.dataclass
class Data:
    k: float = 1.0
    rhs = Plain.rhs


class Reflective(Plain):
    def rhs(self, t, y, args):
        return -getattr(self, "K".lower()) * y


class Holder(eqx.Module):
    model: Plain

    def __call__(self, t, y, args):
        return -self.model.k * y


def from_args(t, y, model):
    return -model.k * y


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (Plain, lambda model: (model.rhs,)),
        (Data, lambda model: (model.rhs,)),
        (Reflective, lambda model: (model.rhs,)),
        (Plain, lambda model: (functools.partial(Plain.rhs, model),)),
        (Plain, lambda model: (Holder(model),)),
        (Plain, lambda model: (from_args, model)),
        (Plain, lambda model: (lambda t, y, args: -model.k * y,)),
    ],
    ids=["method", "dataclass", "getattr", "partial", "in a module", "in args", "closed over"],
)
def test_every_way_of_passing_it(kind, arguments):
    given = arguments(model := kind())
    close(final(*given), np.exp(-1), 1e-6)
    model.k = 2
    close(final(*given), np.exp(-2), 1e-6)


def test_gradient_through_an_attribute():
    model = Plain()

    def loss(k):
        model.k = k
        return final(model.rhs)

    close(
        [loss(1.0), jax.grad(loss)(1.0), jax.grad(loss)(2.0), loss(3.0)],
        np.exp([-1, -1, -2, -3]) * [1, -1, -1, 1],
        1e-6,
    )


class Experiment(Plain):
    calls = 0

    def rhs(self, t, y, args):
        self.calls += 1
        return -self.k * y

    def run(self):
        self.last = final(self.rhs)
        return self.last


def test_results_and_counters_on_the_object_do_not_recompile():
    experiment = Experiment()
    experiment.run()
    with no_compilation():
        close([experiment.run(), experiment.run()], np.exp(-1), 1e-6)


def test_the_cache_does_not_keep_it_alive():
    final((model := Plain()).rhs)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
