import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.common import TIGHT, close


class AlongSine(ode.AbstractTerm):
    """dy = a y d(sin t), so y = y0 exp(a (sin t − sin t0))."""

    a: float

    def vf(self, t, y, args):
        return (self.a * y)[:, None]

    def contr(self, t0, t1, **kwargs):
        return jnp.sin(jnp.array([t1])) - jnp.sin(jnp.array([t0]))

    def prod(self, vf, control):
        return vf @ control


@pytest.mark.parametrize(("t0", "t1"), [(0.0, 1.0), (1.0, 0.0)])
def test_own_term_in_a_sum(t0, t1):
    def final(a):
        terms = ode.MultiTerm(AlongSine(a), ode.ODETerm(lambda t, y, args: -y))
        saveat = ode.SaveAt(ts=[0.5], t1=True)
        return ode.diffeqsolve(
            terms, ode.Tsit5(), t0, t1, None, jnp.ones(1), stepsize_controller=TIGHT, saveat=saveat
        ).ys[-1, 0]

    rise = np.sin(t1) - np.sin(t0)
    expected = np.exp(0.5 * rise - (t1 - t0))
    close(jax.value_and_grad(final)(0.5), (expected, rise * expected))


def test_sum_of_odes_backwards_sees_true_time():
    terms = ode.MultiTerm(ode.ODETerm(lambda t, y, args: t), ode.MultiTerm(ode.ODETerm(lambda t, y, args: t**2)))
    sol = ode.diffeqsolve(terms, ode.Tsit5(), 3, 1, None, 0.0, stepsize_controller=TIGHT)
    close(sol.ys, [-4 - 26 / 3])


class Doubled(ode.ODETerm):
    def contr(self, t0, t1, **kwargs):
        return 2 * (t1 - t0)


def test_an_overridden_control_is_honoured():
    sol = ode.diffeqsolve(Doubled(lambda t, y, args: -y), ode.Tsit5(), 0, 1, None, 1.0, stepsize_controller=TIGHT)
    close(sol.ys, [np.exp(-2)])


class Split(ode.Euler):
    term_structure = ode.MultiTerm[tuple[ode.ODETerm, AlongSine]]


def test_term_structure_looks_inside_a_sum():
    drift = ode.ODETerm(lambda t, y, args: 0.0)
    sol = ode.diffeqsolve(ode.MultiTerm(drift, AlongSine(1.0)), Split(), 0, 1, 1, jnp.ones(1))
    close(sol.ys, [[1 + np.sin(1)]])
    with pytest.raises(ValueError, match="`Split` needs `terms`"):
        ode.diffeqsolve(ode.MultiTerm(drift, drift), Split(), 0, 1, 1, jnp.ones(1))
