"""The built-in explicit Runge–Kutta methods. Each is a file in `tableaus/` and a class here."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx

from .._core.types import PyTree
from .base import AbstractStratonovichSolver
from .explicit import RungeKuttaInterpolation
from .runge_kutta import AbstractERK
from .tableau import ButcherTableau, DenseWeights, ExplicitCoefficients, load_explicit


class _AbstractBuiltIn(AbstractERK):
    _method: eqx.AbstractClassVar[ExplicitCoefficients]

    def order(self, terms: PyTree) -> int:
        return self._method.order


class _AbstractTwoStage(_AbstractBuiltIn, AbstractStratonovichSolver):
    def strong_order(self, terms: PyTree) -> float:
        return 0.5


def _load(name: str) -> tuple[ExplicitCoefficients, ButcherTableau, Callable[..., Any]]:
    method = load_explicit(name.lower())

    class Interpolation(RungeKuttaInterpolation):
        weights: ClassVar[DenseWeights] = method.dense

    # The name under which `pickle` finds it.
    Interpolation.__qualname__ = f"{name}.interpolation_cls"
    return method, method.tableau, Interpolation


class Heun(_AbstractTwoStage):
    """Order 2, two evaluations per step, dense output of order 2: the explicit trapezoidal rule.

    Choose it for rough answers, or a field that is not smooth.
    """

    _method, tableau, interpolation_cls = _load("Heun")


class Midpoint(_AbstractTwoStage):
    """Order 2, two evaluations per step, dense output of order 2: the explicit midpoint rule.

    Choose it over `Heun` when the field cannot be evaluated at the end of the interval.
    """

    _method, tableau, interpolation_cls = _load("Midpoint")


class Ralston(_AbstractTwoStage):
    """Order 2, two evaluations per step, dense output of order 2.

    Of the two-stage methods, it has the smallest bound on its error.
    """

    _method, tableau, interpolation_cls = _load("Ralston")


class SSPRK33(_AbstractBuiltIn):
    """Shu and Osher's order 3, three evaluations per step, dense output of order 2, no error estimate.

    Choose it for conservation laws: it keeps any bound on the total variation that Euler's method keeps at the
    same step size. Use constant steps, or wrap it in `HalfSolver`.
    """

    _method, tableau, interpolation_cls = _load("SSPRK33")


class Bosh3(_AbstractBuiltIn):
    """Bogacki and Shampine's 3(2) pair: three evaluations per step, dense output of order 3.

    Choose it for tolerances of about 1e-3 and looser.
    """

    _method, tableau, interpolation_cls = _load("Bosh3")


class Dopri5(_AbstractBuiltIn):
    """Dormand and Prince's 5(4) pair: six evaluations per step, dense output of order 4.

    Choose it to match other libraries' default; `Tsit5` is usually a little more efficient.
    """

    _method, tableau, interpolation_cls = _load("Dopri5")


class Tsit5(_AbstractBuiltIn):
    """Tsitouras' 5(4) pair: six evaluations per step, dense output of order 4.

    The first method to try on a non-stiff problem, at tolerances from about 1e-3 to 1e-8.

    Example:
        >>> from odesolve import ODETerm, PIDController, Tsit5, diffeqsolve
        >>> term, controller = ODETerm(lambda t, y, args: -y), PIDController(rtol=1e-6, atol=1e-6)
        >>> round(float(diffeqsolve(term, Tsit5(), 0, 1, None, 1.0, stepsize_controller=controller).ys[0]), 4)
        0.3679
    """

    _method, tableau, interpolation_cls = _load("Tsit5")


class Vern7(_AbstractBuiltIn):
    """Verner's 7(6) pair: ten evaluations per step, and six more for dense output of order 6.

    Choose it for tolerances from about 1e-7 to 1e-10.
    """

    _method, tableau, interpolation_cls = _load("Vern7")


class Dopri8(_AbstractBuiltIn):
    """Prince and Dormand's 8(7) pair: 13 evaluations per step, dense output of order 5.

    For tight tolerances. Choose `DOP853` instead when values between the steps matter.
    """

    _method, tableau, interpolation_cls = _load("Dopri8")


class DOP853(_AbstractBuiltIn):
    """Hairer's 8(5, 3) method: 12 evaluations per step, and three more for dense output of order 7.

    Choose it for tolerances from about 1e-8 to 1e-12.
    """

    _method, tableau, interpolation_cls = _load("DOP853")
    _b_error_low = _method.b_error_low


class Vern9(_AbstractBuiltIn):
    """Verner's 9(8) pair: 16 evaluations per step, and ten more for dense output of order 9.

    Choose it for tolerances of 1e-10 and tighter.
    """

    _method, tableau, interpolation_cls = _load("Vern9")
