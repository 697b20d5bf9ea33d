"""Methods that correct Euler's step by how the diffusion changes along the noise: Kloeden and Platen (1992)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._core.trees import as_inexact, scale
from ..._core.types import PyTree, Scalar
from ..._terms.base import AbstractTerm
from ..._terms.flat import Flat
from ..base import AbstractItoSolver, AbstractStratonovichSolver
from ..simple import Stepped, combined, moved, stepped
from .parts import AbstractSplitSolver

# Itô's correction is summed over so many channels of noise at a time, which bounds its memory.
_CHANNELS = 64


class EulerHeun(AbstractSplitSolver, AbstractStratonovichSolver):
    """For a Stratonovich SDE: strong order 0.5, or 1 for commutative noise, from one drift and two diffusions a step.

    Choose it over `Heun` when the drift is the dear part. It has no error estimate.
    """

    def order(self, terms: PyTree) -> int:
        return 1

    def strong_order(self, terms: PyTree) -> float:
        return 0.5

    def step(
        self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree, solver_state: None, made_jump: Scalar
    ) -> Stepped:
        drift, diffusion, h = self._parts(terms, t0, t1)
        noise = diffusion.contr(t0, t1)
        first = diffusion.vf_prod(t0, y0, args, noise)
        second = diffusion.vf_prod(t0, moved(y0, (1, first)), args, noise)
        return stepped(y0, moved(y0, (1, drift.vf_prod(t0, y0, args, h)), (0.5, first), (0.5, second)))


def _along(diffusion: AbstractTerm, t: Scalar, y: PyTree, args: PyTree) -> Callable[[PyTree], tuple[PyTree, PyTree]]:
    """From a noise w to g w, and the derivative of g w in the direction g w."""

    def along(noise: PyTree) -> tuple[PyTree, PyTree]:
        def kick(y: PyTree) -> PyTree:
            return combined(y, (1, diffusion.vf_prod(t, y, args, noise)))

        return jax.jvp(kick, (y,), (kick(y),))

    return along


class _AbstractMilstein(AbstractSplitSolver):
    def order(self, terms: PyTree) -> int:
        return 1

    def strong_order(self, terms: PyTree) -> float:
        return 1

    def step(
        self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree, solver_state: None, made_jump: Scalar
    ) -> Stepped:
        drift, diffusion, h = self._parts(terms, t0, t1)
        y, noise = jax.tree.map(as_inexact, (y0, diffusion.contr(t0, t1)))
        along = _along(diffusion, t0, y, args)
        kick, bend = along(noise)
        changes = [(1.0, drift.vf_prod(t0, y, args, h)), (1.0, kick), (0.5, bend)]
        if isinstance(self, AbstractItoSolver):
            changes.append((-0.5, jax.tree.map(lambda x: scale(abs(t1 - t0), x), _mean_bend(along, noise))))
        return stepped(y0, moved(y, *changes))


def _mean_bend(along: Callable[[PyTree], tuple[PyTree, PyTree]], noise: PyTree) -> PyTree:
    """The expectation of the second-order term for a step of unit length: its sum over the channels."""
    flat = Flat.of(noise)
    # The real and imaginary parts of a complex channel share its variance.
    deviations = flat.ravel_tree(
        jax.tree.map(lambda x: jnp.full_like(x, (1 + 1j) / 2**0.5 if jnp.iscomplexobj(x) else 1), noise)
    )

    def bend(channel: Array) -> PyTree:
        return along(flat.unravel_tree(jnp.where(jnp.arange(flat.size) == channel, deviations, 0)))[1]

    def total(channels: Array) -> PyTree:
        return jax.tree.map(lambda x: x.sum(0), jax.vmap(bend)(channels))

    if flat.size <= _CHANNELS:
        return total(jnp.arange(flat.size))
    blocks = jnp.arange(-(-flat.size // _CHANNELS) * _CHANNELS).reshape(-1, _CHANNELS)
    return jax.tree.map(lambda x: x.sum(0), lax.map(jax.checkpoint(total), blocks))


class ItoMilstein(_AbstractMilstein, AbstractItoSolver):
    """For an Itô SDE: strong order 1 if the noise is commutative, as scalar noise is, and otherwise 0.5.

    Choose it over `Euler` when single paths matter. It differentiates the diffusion once for each channel of noise.

    Example:
        >>> import jax
        >>> from odesolve import ControlTerm, ItoMilstein, MultiTerm, ODETerm, VirtualBrownianTree, diffeqsolve
        >>> path = VirtualBrownianTree(0, 1, 1e-3, (), jax.random.key(0))
        >>> terms = MultiTerm(ODETerm(lambda t, y, args: y / 2), ControlTerm(lambda t, y, args: y, path))
        >>> final = diffeqsolve(terms, ItoMilstein(), 0, 1, 1e-3, 1.0).ys[0]
        >>> bool(abs(final / jax.numpy.exp(path.evaluate(1)) - 1) < 0.01)
        True
    """


class StratonovichMilstein(_AbstractMilstein, AbstractStratonovichSolver):
    """For a Stratonovich SDE: strong order 1 if the noise is commutative, and otherwise 0.5.

    It takes one derivative of the diffusion. `EulerHeun` reaches the same order without.
    """
