"""The densities and distribution functions of `scipy.stats.norm`, `lognorm` and `gamma`.

Outside its support a formula is given a harmless argument, so that no NaN reaches a derivative.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..foreign import RANDOM_CURE, Foreign, Modelled, Viewer
from ..values import UNKNOWN, Recording, StandIn
from .arguments import doubles, nan_unless
from .incomplete_gamma import incomplete_gamma

_METHODS = "cdf", "logpdf", "pdf", "sf"
_LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2


def _special() -> Any:
    return sys.modules["scipy.special"]


def _normal(recording: Recording, method: str, z: Any) -> Any:
    if method == "logpdf":
        return -z * z / 2 - _LOG_ROOT_TWO_PI
    return _special().ndtr(z if method == "cdf" else -z)


def _lognormal(recording: Recording, method: str, z: Any, s: Any) -> Any:
    logarithm = np.log(z)
    found = _normal(recording, method, logarithm / s)
    return found - logarithm - np.log(s) if method == "logpdf" else found


def _gamma(recording: Recording, method: str, z: Any, a: Any) -> Any:
    if method == "logpdf":
        return (a - 1) * np.log(np.minimum(z, np.finfo(float).max)) - z - _special().gammaln(a)
    return incomplete_gamma(recording, a, z, is_upper=method == "sf")


class _Family(NamedTuple):
    """A distribution of z = (x - loc) / scale.

    Attributes:
        standard: Of the recording, one of "cdf", "sf" and "logpdf", a z inside the support, and any shape parameter.
        parameters: It takes them as SciPy does, and gives `loc`, `scale` and any shape parameter.
        lowest: The lower end of the support.
    """

    standard: Callable[..., Any]
    parameters: Callable[..., tuple[Any, ...]]
    lowest: float


_FAMILIES = {
    "gamma_gen": _Family(_gamma, lambda a, loc=0, scale=1: (loc, scale, a), 0),
    "lognorm_gen": _Family(_lognormal, lambda s, loc=0, scale=1: (loc, scale, s), 0),
    "norm_gen": _Family(_normal, lambda loc=0, scale=1: (loc, scale), -np.inf),
}


def _family_of(distribution: Any) -> _Family | None:
    """An instance of SciPy's class may have been made with another support, or another value in place of NaN."""
    cls = type(distribution)
    family = _FAMILIES.get(cls.__name__) if cls.__module__.startswith("scipy.stats.") else None
    is_usual = family and (distribution.a, distribution.b) == (family.lowest, np.inf)
    return family if is_usual and np.isnan(distribution.badvalue) else None


def _standard(recording: Recording, family: _Family, method: str, z: Any, shapes: list[Any]) -> Any:
    """For any `z`. The `method` "pdf" is that of "logpdf"."""
    own = "logpdf" if method == "pdf" else method
    if family.lowest:
        found = family.standard(recording, own, z)
        return np.exp(found) if method == "pdf" else found
    outside: Any = {"cdf": 0.0, "logpdf": -np.inf, "sf": 1.0}[own]
    is_outside = z <= 0
    found = family.standard(recording, own, np.where(is_outside, 1.0, z), *shapes)
    if family.standard is _gamma and own == "logpdf":  # Its density at zero is that of z ** (a - 1).
        # `z < 0` would be a second switch at the same time.
        outside = np.where((z != 0) | (shapes[0] > 1), outside, np.where(shapes[0] < 1, np.inf, 0.0))[()]
    found = np.where(is_outside, outside, found)
    return np.exp(found) if method == "pdf" else found


def _evaluated(family: _Family, method: str, recording: Recording, x: Any, *args: Any, **options: Any) -> Any:
    loc, scale, *shapes = (doubles(recording, "a parameter", part) for part in family.parameters(*args, **options))
    found = _standard(recording, family, method, (doubles(recording, "x", x) - loc) / scale, shapes)
    found = found / scale if method == "pdf" else found - np.log(scale) if method == "logpdf" else found
    return nan_unless((scale > 0) & (shapes[0] > 0) if shapes else scale > 0, found)


def _with_parameters(family: _Family, method: str, args: Any, options: Any) -> Callable[..., Any]:
    return lambda recording, x: _evaluated(family, method, recording, x, *args, **options)


class _Frozen(StandIn):
    """A distribution with an unknown parameter."""

    __slots__ = ("_family", "_parameters", "_recording")
    _is_unknown = True

    def __init__(self, family: _Family, recording: Recording, *args: Any, **options: Any) -> None:
        family.parameters(*args, **options)  # For its errors.
        self._family, self._recording, self._parameters = family, recording, (args, options)

    def _refuse(self, use: str = "needs") -> NoReturn:
        self._recording.refuse(f"{use} a distribution whose parameter is {UNKNOWN}")

    _original = property(_refuse)

    def __getattr__(self, name: str) -> Any:
        if name == "rvs":
            self._recording.refuse_effect("calls `rvs` of `scipy.stats`", RANDOM_CURE)
        if name not in _METHODS:
            self._refuse(f"uses `.{name}` of")
        return functools.partial(_with_parameters(self._family, name, *self._parameters), self._recording)


def _distribution(x: Any, view: Viewer) -> Foreign:
    family = _family_of(x)
    return Foreign(x, view) if family is None else Modelled(x, view, functools.partial(_Frozen, family))


def _method(fn: Any, view: Viewer) -> Foreign:
    family = _family_of(fn.__self__)
    return Modelled(fn, view, functools.partial(_evaluated, family, fn.__name__)) if family else Foreign(fn, view)


def _method_of_frozen(fn: Any, view: Viewer) -> Foreign:
    frozen = fn.__self__
    if (family := _family_of(frozen.dist)) is None:
        return Foreign(fn, view)
    return Modelled(fn, view, _with_parameters(family, fn.__name__, view(frozen.args), view(frozen.kwds)))


FUNCTIONS: dict[str, Callable[..., Any]] = {}
OBJECTS: dict[str, Callable[..., Any]] = {
    **{f"scipy.stats.{name}": _distribution for name in _FAMILIES},
    **{f"scipy.stats.{name}.{method}": _method for name in _FAMILIES for method in _METHODS},
    **{f"scipy.stats.rv_continuous_frozen.{method}": _method_of_frozen for method in _METHODS},
}
