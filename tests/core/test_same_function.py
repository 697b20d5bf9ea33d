"""Outside `jit`, a solve sees what its functions read as it is now, and compiles again only if that has changed."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from odesolve._tracing import fingerprint
from odesolve._tracing.jit import cached_jit
from tests.common import close, solve
from tests.core.test_recompilation import no_compilation

_IMPORTS = "import collections, dataclasses, functools, types, equinox as eqx, jax, jax.numpy as jnp, numpy as np"


@pytest.fixture
def run(monkeypatch):
    """Runs code as a notebook runs a cell, and returns the notebook's variables."""
    monkeypatch.setitem(sys.modules, "settings", settings := types.ModuleType("settings"))
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))
    exec("k = 1.0\ndef get(): return k", vars(settings))

    def run(code):
        exec(f"{_IMPORTS}\n{code}", vars(notebook))
        return notebook

    return run


def caller():
    """A compiled call of its argument, and a list with an entry for each trace."""
    traces = []
    return cached_jit(lambda fn: traces.append(None) or jnp.asarray(fn(), float)), traces


_MODULE = "class M(eqx.Module):\n"
# Code that defines a function `f` which gives 1, and code that makes it give 2.
CHANGES = {
    "global": ("k = 1.0\nf = lambda: k", "k = 2.0"),
    "global in a comprehension": ("k = 1\nf = lambda: sum([k for _ in 'a'])", "k = 2"),
    "sign of zero": ("k = 0.0\nf = lambda: 1 + np.signbit(k)", "k = -0.0"),
    "helper's global": ("k = 1\ndef g(): return k\nf = lambda: g()", "k = 2"),
    "redefined helper": ("def g(): return 1\nf = lambda: g()", "def g(): return 2"),
    "reloaded in place": ("f = lambda: 1", "f.__code__ = (lambda: 2).__code__"),
    "recursive helper": ("k = 1\ndef g(n): return g(n - 1) if n else k\nf = lambda: g(2)", "k = 2"),
    "shadowed builtin": ("f = lambda: abs(1)", "abs = lambda x: 2"),
    "library function": ("g = jnp.floor\nf = lambda: g(1.5)", "g = jnp.ceil"),
    "module attribute": ("import settings\nf = lambda: settings.k", "settings.k = 2"),
    "module's function": ("from settings import get\nf = lambda: get()", "import settings; settings.k = 2"),
    "module by getattr": ("import settings\nf = lambda: getattr(settings, 'K'.lower())", "settings.k = 2"),
    "inner import": ("def f():\n from settings import k\n return k", "import settings; settings.k = 2"),
    "globals()": ("k = 1\nf = lambda: globals()['k']", "k = 2"),
    "cell": ("f = (lambda k: lambda: k)(1)", "f.__closure__[0].cell_contents = 2"),
    "default": ("def f(k=[1]): return k[0]", "f.__defaults__[0][0] = 2"),
    "keyword default": ("def f(*, k=1): return k", "f.__kwdefaults__['k'] = 2"),
    "function attribute": ("f = lambda: f.k\nf.k = 1", "f.k = 2"),
    "dict": ("p = {'a': {'k': 1}}\nf = lambda: p['a']['k']", "p['a']['k'] = 2"),
    "defaultdict": ("p = collections.defaultdict(lambda: 1)\nf = lambda: p['k']", "p['k'] = 2"),
    "long list": ("p = [1.0] * 99\nf = lambda: p[50]", "p[50] = 2.0"),
    "namespace": ("p = types.SimpleNamespace(k=1)\nf = lambda: p.k", "p.k = 2"),
    "named tuple": ("P = collections.namedtuple('P', 'k')\np = P(1)\nf = lambda: p.k", "p = P(2)"),
    "NumPy number": ("k = np.float32(1)\nf = lambda: k", "k = k * 2"),
    "small array": ("a = np.ones(3)\nf = lambda: jnp.max(a)", "a[1] = 2"),
    "large array": ("a = np.ones(10**5)\nf = lambda: jnp.max(a)", "a[54321] = 2"),
    "strided array": ("b = np.ones((99, 99))\na = b.T[::2]\nf = lambda: a.max()", "b[4, 4] = 2"),
    "read-only view": ("b = np.ones(1)\na = np.broadcast_to(b, 999)\nf = lambda: a[5]", "b[0] = 2"),
    "read-only array": ("a = np.asarray(jnp.ones(999))\nf = lambda: a[5]", "a = np.asarray(jnp.full(999, 2.0))"),
    "mask": ("a = np.ma.array([2, 1] * 99, mask=[1, 0] * 99)\nf = lambda: a.max()", "a.mask[0] = False"),
    "JAX array": ("a = jnp.ones(())\nf = lambda: a", "a = a + 1"),
    "class attribute": ("class C: k = 1\nf = lambda: C.k", "C.k = 2"),
    "constructor": ("k = 1\nclass C:\n def __init__(self): self.x = k\nf = lambda: C().x", "k = 2"),
    "static method": ("k = 1\nclass C:\n g = staticmethod(lambda: k)\nf = lambda: C.g()", "k = 2"),
    "dataclass": ("@dataclasses.dataclass\nclass C:\n k: int\n __call__ = lambda s: s.k\nf = C(1)", "f.k = 2"),
    "partial": ("k = 1\nf = functools.partial(lambda x: x * k, 1)", "k = 2"),
    "partial of a library's": ("a = np.ones(1)\nf = functools.partial(np.max, a)", "a[0] = 2"),
    "JAX's partial": ("k = 1\nf = jax.tree_util.Partial(lambda x: x * k, 1)", "k = 2"),
    "under grad": ("k = 1\ng = jax.grad(lambda x: k * x)\nf = lambda: g(0.0)", "k = 2"),
    "under filter_grad": ("k = 1\ng = eqx.filter_grad(lambda x: k * x)\nf = lambda: g(jnp.zeros(()))", "k = 2"),
    "custom rule": (
        "k = 1\ng = jax.custom_jvp(lambda x: x)\ng.defjvp(lambda x, v: (x[0], k * v[0]))\nf = lambda: jax.grad(g)(0.0)",
        "k = 2",
    ),
    "Equinox module": (f"k = 1\n{_MODULE} def __call__(self): return k\nf = M()", "k = 2"),
    "Equinox method": (f"k = 1\n{_MODULE} def g(s): return s.h()\n def h(s): return k\nf = M().g", "k = 2"),
    "static field": (
        f"k = 1\n{_MODULE} g: object = eqx.field(static=True)\n __call__ = lambda s: s.g()\nf = M(lambda: k)",
        "k = 2",
    ),
    "global network": (
        "n = eqx.nn.Lambda(lambda x: x)\nf = lambda: n(1)",
        "n = eqx.nn.Lambda(lambda x: 2 * x)",
    ),
    "read and written": ("p = [1, 0]\ndef f():\n p[1] = p[0]\n return p[1]", "p[0] = 2"),
    "index of a write": ("i = 0\ndef f():\n a = [1, 1]\n a[i] = 2\n return a[1]", "i = 1"),
    "appended value": ("k = 1\ndef f():\n a = []\n a.append(k)\n return a[0]", "k = 2"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_and_nothing_else_is_traced_again(name, run):
    call, traces = caller()
    for value, code in enumerate(CHANGES[name], 1):
        f = run(code).f
        assert [call(f), call(f), len(traces)] == [value] * 3


# Code that defines `f`, and code that changes nothing that its value depends on.
NON_CHANGES = {
    "other global": ("k = 1\nf = lambda: k", "result = 2"),
    "equal value": ("a = np.ones(999)\nf = lambda: a[0]", "a = np.ones(999)"),
    "NaN": ("k = float('nan')\nf = lambda: k", "k = float('nan')"),
    "other attribute": ("import settings\nf = lambda: settings.k", "settings.result = 2"),
    "counter": ("n = 0\ndef f():\n global n\n n += 1\n return 1", "n = 50"),
    "counter in a dict": ("n = {'f': 0}\ndef f():\n n['f'] += 1\n return 1", "f()"),
    "log": ("log = []\nf = lambda: jax.debug.callback(lambda: log.append(1)) or 1", "log.append(2)"),
    "objects of libraries": (
        "import io, logging, threading, unittest.mock, scipy.interpolate, scipy.sparse\n"
        "np.savez(file := io.BytesIO(), a=1), file.seek(0)\n"
        "p = [np.load(file), logging.getLogger(), threading.Lock(), unittest.mock.Mock(), (x for x in ())]\n"
        "p += [np.random.default_rng(), scipy.interpolate.interp1d([0, 1], [0, 1]), scipy.sparse.eye(999)]\n"
        "p += [jax.random.key(0), jnp.float32, jax.nn.relu, range(3)]\n"
        "f = lambda: len(p)",
        "pass",
    ),
    "unused method": (f"k = 1\n{_MODULE} __call__ = lambda s: 1\n def plot(s): return k\nf = M()", "k = 2"),
}


@pytest.mark.parametrize("name", NON_CHANGES)
def test_what_a_function_does_not_read_may_change(name, run):
    call, traces = caller()
    for code in NON_CHANGES[name]:
        call(run(code).f)
    assert len(traces) == 1


def test_a_large_table_is_copied_once_and_a_read_only_one_never(run):
    call, _ = caller()
    notebook = run("a, b = np.ones(999), np.ones(999)\nb.flags.writeable = False\nf = lambda: a[0] + b[0]")
    call(notebook.f)
    copy, _ = fingerprint._copies[key := id(notebook.a)]
    call(notebook.f)
    assert fingerprint._copies[key][0] is copy and id(notebook.b) not in fingerprint._copies
    run("del a")
    assert key not in fingerprint._copies


RATE = 1.0
TRACED_RATES = []


def decaying(t, y, args):
    return -RATE * y


def unit_decay(t, y, args):
    return -y


def scaled(t, y, args):
    return y**RATE


def at_rate(t, y, args, **_):
    return t - RATE


def is_early(x):
    return x < RATE


def step_on(x):
    return x + 0.5


class Decaying(ode.ODETerm):
    def vf(self, t, y, args):
        return -RATE * y


USES = {
    "field": lambda: solve(decaying, 0, 1, 1.0).ys[0],
    "gradient": lambda: jax.grad(lambda y0: solve(decaying, 0, 1, y0).ys[0])(1.0),
    "own term": lambda: solve(Decaying(unit_decay), 0, 1, 1.0).ys[0],
    "saved": lambda: solve(unit_decay, 0, 1, 1.0, saveat=ode.SaveAt(t1=True, fn=scaled)).ys[0],
    "event": lambda: solve(unit_decay, 0, 3, 1.0, event=ode.Event(at_rate, ode.VeryChord(1e-9, 1e-9))).ys[0],
    "loop": lambda: np.exp(-ode.while_loop(is_early, step_on, 0.0)),
}


@pytest.mark.parametrize("name", USES)
def test_a_global_rate_in_each_function_of_a_solve(name, monkeypatch):
    close(USES[name](), np.exp(-1))
    monkeypatch.setitem(globals(), "RATE", 2.0)
    close(USES[name](), np.exp(-2))
    monkeypatch.setitem(globals(), "RATE", 1.0)
    with no_compilation():
        close(USES[name](), np.exp(-1))


def no_preconditioner(t, y, args, gamma, v):
    TRACED_RATES.append(RATE)
    return v


def test_solve_ivp_compiles_again_for_what_a_function_in_its_method_reads(monkeypatch):
    method = ode.BDF(preconditioner=no_preconditioner)
    for rate in (1.0, 2.0):
        monkeypatch.setitem(globals(), "RATE", rate)
        close(ode.solve_ivp(decaying, (0, 1), [1.0], method, args=(None,), rtol=1e-6).y[0, -1], np.exp(-rate), 1e-4)
        assert TRACED_RATES[-1] == rate
