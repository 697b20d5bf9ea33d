"""The built-in diagonally implicit and implicit–explicit methods."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
import optimistix as optx
from jax import Array

from ..._core.checks import optional_count, require_instance
from ..._core.types import PyTree, Scalar
from ..._paths.local import (
    AbstractFractionInterpolation,
    LocalLinearInterpolation,
    ThirdOrderHermitePolynomialInterpolation,
)
from ..._terms.base import AbstractTerm, MultiTerm
from ..._terms.equation import Equation
from ..base import AbstractImplicitSolver
from ..method import Accuracy, Method
from ..root_finder import VeryChord, with_stepsize_controller_tols
from ..runge_kutta import AbstractESDIRK, AbstractRungeKutta, CalculateJacobian
from ..stages import continuous_extension
from ..tableau import ButcherTableau, DenseWeights, MultiButcherTableau, below_diagonal, numbers, read_method
from .diagonal import BackwardEulerMethod
from .methods import AbstractBuiltInStiff, WithLinearAlgebra


class _AbstractWithRootFinder(AbstractImplicitSolver, WithLinearAlgebra):
    root_finder: optx.AbstractRootFinder = with_stepsize_controller_tols(VeryChord)()
    root_find_max_steps: int = 10

    def __check_init__(self) -> None:
        if not isinstance(self.root_finder, optx.AbstractLeastSquaresSolver | optx.AbstractMinimiser):
            require_instance("root_finder", self.root_finder, optx.AbstractRootFinder, "VeryChord(rtol, atol)")
        optional_count("root_find_max_steps", self.root_find_max_steps, 1)


class ImplicitEuler(AbstractBuiltInStiff, _AbstractWithRootFinder):
    """The L-stable backward Euler method of order 1, with linear dense output.

    Choose it for constant steps that must be stable at any length and need not be accurate.
    """

    interpolation_cls: ClassVar[Callable[..., Any]] = LocalLinearInterpolation

    def order(self, terms: PyTree) -> int:
        return 1

    def error_order(self, terms: PyTree) -> int:
        return 2

    def _built_in(self, equation: Equation, accuracy: Accuracy) -> Method:
        return BackwardEulerMethod(self, equation, accuracy)


def _tableau(data: dict[str, Any], weights: dict[str, Any]) -> ButcherTableau:
    a, c, b, b_error = numbers(weights["A"]), numbers(data["c"])[1:], numbers(weights["b"]), numbers(weights["b_error"])
    implicit = (np.diag(a), below_diagonal(numbers(data["predictor"]))) if np.diag(a).any() else ()
    return ButcherTableau(c, b, b_error, below_diagonal(a), *implicit)


class _AbstractFromFile(_AbstractWithRootFinder):
    _data: eqx.AbstractClassVar[dict[str, Any]]

    def order(self, terms: PyTree) -> int:
        return self._data["order"]

    def error_order(self, terms: PyTree) -> int:
        return min(self._data["order"], self._data["embedded_order"]) + 1


class _AbstractHermiteESDIRK(_AbstractFromFile, AbstractESDIRK):
    interpolation_cls: ClassVar[Callable[..., Any]] = ThirdOrderHermitePolynomialInterpolation.from_k


def _esdirk(name: str) -> tuple[dict[str, Any], ButcherTableau]:
    data = read_method(name)
    return data, _tableau(data, data)


class TRBDF2(_AbstractHermiteESDIRK):
    """An L-stable ESDIRK method of order 2, with 2 implicit stages: a trapezoidal step and then a BDF2 step.

    Choose it for a large stiff system at loose tolerances, or one with frequent jumps.
    """

    _data, tableau = _esdirk("trbdf2")


class Kvaerno3(_AbstractHermiteESDIRK):
    """An L-stable ESDIRK method of order 3, with 3 implicit stages and cubic dense output.

    Choose it for loose tolerances, or a term that is not an `ODETerm`.
    """

    _data, tableau = _esdirk("kvaerno3")


class Kvaerno4(_AbstractHermiteESDIRK):
    """An L-stable ESDIRK method of order 4, with 4 implicit stages and cubic dense output.

    One stage lies 15% of the step beyond its end, so the field must be defined a little past `t1`.
    """

    _data, tableau = _esdirk("kvaerno4")


class Kvaerno5(_AbstractHermiteESDIRK):
    """An L-stable ESDIRK method of order 5, with 6 implicit stages and cubic dense output.

    `Rodas5P` is usually several times faster. One stage lies 23% of the step beyond its end, so the field must be
    defined a little past `t1`.
    """

    _data, tableau = _esdirk("kvaerno5")


class _AbstractAdditiveInterpolation(AbstractFractionInterpolation):
    """`k` holds the stacked explicit stages and the stacked implicit ones, each times the step's length."""

    weights: eqx.AbstractClassVar[tuple[DenseWeights, ...]]

    t0: Scalar
    t1: Scalar
    y0: PyTree
    y1: PyTree
    k: tuple[PyTree, ...]

    def at_fraction(self, theta: Array) -> PyTree:
        def leaf(y0: Array, *parts: Array) -> Array:
            pairs = zip(self.weights, parts, strict=True)
            return sum((continuous_extension(dense, theta, theta, 1.0, list(k)) for dense, k in pairs), y0)

        return jax.tree.map(leaf, self.y0, *self.k)


class _AbstractIMEX(_AbstractFromFile, AbstractRungeKutta):
    term_structure: ClassVar[PyTree] = MultiTerm[tuple[AbstractTerm, AbstractTerm]]
    calculate_jacobian: ClassVar[CalculateJacobian] = CalculateJacobian.second_stage


def _imex(name: str) -> tuple[dict[str, Any], MultiButcherTableau, Callable[..., Any]]:
    data = read_method(name.lower())
    parts = data["explicit"], data["implicit"]
    dense = tuple(DenseWeights(data["dense_order"], numbers(part["dense_b"]), np.zeros(0), ()) for part in parts)

    class Interpolation(_AbstractAdditiveInterpolation):
        weights: ClassVar[tuple[DenseWeights, ...]] = dense

    # The name under which `pickle` finds it.
    Interpolation.__qualname__ = f"{name}.interpolation_cls"
    return data, MultiButcherTableau(*(_tableau(data, part) for part in parts)), Interpolation


class Sil3(_AbstractIMEX):
    """An implicit–explicit method of order 2 for `MultiTerm(explicit, implicit)`, with 3 implicit stages.

    Choose it for fast waves beside slow ones. Each stage takes its own factorisation.
    """

    _data, tableau, interpolation_cls = _imex("Sil3")
    calculate_jacobian: ClassVar[CalculateJacobian] = CalculateJacobian.every_stage


class KenCarp3(_AbstractIMEX):
    """An implicit–explicit method of order 3 for `MultiTerm(explicit, implicit)`, with dense output of order 2.

    Choose it over `KenCarp4` at loose tolerances.
    """

    _data, tableau, interpolation_cls = _imex("KenCarp3")


class KenCarp4(_AbstractIMEX):
    """An implicit–explicit method of order 4 for `MultiTerm(explicit, implicit)`, with dense output of order 3.

    Choose it when only one term is stiff, and the other is costly to differentiate or would fill the Jacobian.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import KenCarp4, MultiTerm, ODETerm, PIDController, diffeqsolve
        >>> terms = MultiTerm(ODETerm(lambda t, y, args: 100 * jnp.cos(t)), ODETerm(lambda t, y, args: -100 * y))
        >>> solution = diffeqsolve(terms, KenCarp4(), 0, 1, None, 0.0, stepsize_controller=PIDController(1e-4, 1e-4))
        >>> round(float(solution.ys[0]), 2)
        0.55
    """

    _data, tableau, interpolation_cls = _imex("KenCarp4")


class KenCarp5(_AbstractIMEX):
    """An implicit–explicit method of order 5 for `MultiTerm(explicit, implicit)`, with dense output of order 3.

    Choose it over `KenCarp4` at tight tolerances.
    """

    _data, tableau, interpolation_cls = _imex("KenCarp5")
