"""Scanning the spectrum of M y′ = J y for the fastest mode that grows, one range of |λ| after another."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.trees import select
from .._core.types import Scalar
from .._tracing.flow import repeat
from .krylov import Linear
from .spectrum import KRYLOV_SIZE, Mode, least_stable_mode

_SLOWEST = 1e-4  # Growth in each radian. Less than that is taken for rounding.
# Each τ is so many times smaller than the last: as a rule, with a whole Krylov space, and after a mode that grows,
# which may have hidden a faster one.
_SPACING, _WIDE_SPACING, _CLOSE_SPACING = 1e2, 1e4, 30
_MOST_REFINEMENTS = 2


class Growing(NamedTuple):
    modulus: Array  # |λ|, or 0 if no mode grows.
    rate: Array  # Re λ


class Spectrum(NamedTuple):
    operator: Callable[[Array], Linear]  # From τ to (M − τJ)⁻¹ M.
    may_grow: Callable[[Array], Scalar]  # Whether a mode beyond some |λ| may.
    start: Array  # Only the modes that are in this vector are found.
    least_rate: Array  # Slower growth does not matter.


class _Scan(NamedTuple):
    least: Array  # The |λ| from which the spectrum is still to be scanned.
    tau: Array
    start: Array
    refinements: Scalar
    found: Growing


def fastest_growing(spectrum: Spectrum, least: Array) -> Growing:
    """Among the modes whose |λ| is at least about `least`."""
    is_whole = len(spectrum.start) <= KRYLOV_SIZE and jnp.finfo(least.dtype).eps < 1e-10
    spacing, zero = _WIDE_SPACING if is_whole else _SPACING, jnp.zeros_like(least)
    first = _Scan(least, 1 / (least * spacing**0.5), spectrum.start, jnp.int32(0), Growing(zero, zero))
    return repeat(lambda scan: spectrum.may_grow(scan.least), functools.partial(_next, spectrum, spacing), first).found


def _next(spectrum: Spectrum, spacing: float, scan: _Scan) -> _Scan:
    """A mode that may grow is looked at again, from its own vector and with its own τ."""
    mode = least_stable_mode(spectrum.operator(scan.tau), scan.start)
    modulus = mode.modulus / scan.tau
    is_in_range = (mode.modulus < 10 * spacing**0.5) & (modulus > spectrum.least_rate)
    is_resolved = mode.modulus > 0.1 / spacing**0.5  # Rounding splits a slower pair into two, of which one may grow.
    grows = (
        is_in_range
        & is_resolved
        & _is_sure(mode)
        & (mode.growth > jnp.maximum(_SLOWEST, spectrum.least_rate / modulus))
    )
    found = select(grows & (modulus > scan.found.modulus), Growing(modulus, modulus * mode.growth), scan.found)

    least = scan.least * jnp.where(_is_sure(mode) & (mode.growth > _SLOWEST), _CLOSE_SPACING, spacing)
    onward = _Scan(least, 1 / (least * spacing**0.5), spectrum.start, jnp.int32(0), found)
    again = _Scan(scan.least, 0.5 / modulus, mode.vector, scan.refinements + 1, found)
    is_suspect = is_in_range & mode.may_grow & ~_is_sure(mode) & (mode.doubt > 0.1 * _SLOWEST)
    return select(is_suspect & (scan.refinements < _MOST_REFINEMENTS), again, onward)


def _is_sure(mode: Mode) -> Scalar:
    return mode.doubt < jnp.minimum(0.1 * abs(mode.growth), 1e-3)
