"""JAX's counterparts of the functions of NumPy, `math` and `scipy.special`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np
from jax import Array, lax

from ..._field.roots import flat_root
from ..._tracing.jaxprs import CONTINUOUS

# Those whose results' shapes follow from their arguments' shapes and options, and that mean the same in JAX.
_FUNCTIONS = """
    all allclose amax amin angle any append argmax argmin argsort around array_split atleast_1d atleast_2d average block
    broadcast_to clip column_stack concatenate convolve correlate cross cumprod cumsum delete diag diagonal diff
    digitize dot ediff1d einsum expand_dims flip fliplr flipud gradient hsplit hstack i0 imag inner insert
    interp isclose kron linspace max mean meshgrid min moveaxis nan_to_num nansum outer pad polyval prod ptp ravel real
    repeat reshape roll round searchsorted select sinc sort split squeeze stack std sum swapaxes take tensordot tile
    trace transpose trapezoid tril triu var vdot vsplit vstack where
    fft.fft fft.fft2 fft.fftn fft.fftshift fft.ifft fft.ifft2 fft.ifftn fft.ifftshift fft.irfft fft.irfft2 fft.irfftn
    fft.rfft fft.rfft2 fft.rfftn
    linalg.cholesky linalg.det linalg.inv linalg.matrix_power linalg.multi_dot linalg.norm linalg.pinv linalg.solve
""".split()  # noqa: SIM905


def _named(module: Any, path: str) -> Any:
    return functools.reduce(lambda x, name: getattr(x, name, None), path.split("."), module)


FUNCTIONS = {_named(np, x): _named(jnp, x) for x in _FUNCTIONS if _named(np, x) and _named(jnp, x)}
FUNCTIONS[np.full] = jnp.full
# NumPy would refuse the placeholder of a matrix as singular.
INVERTING = frozenset({np.linalg.cholesky, np.linalg.inv, np.linalg.matrix_power, np.linalg.pinv, np.linalg.solve})
# So many of their arguments are sequences of arrays.
OF_SEQUENCES = dict.fromkeys([np.column_stack, np.concatenate, np.hstack, np.linalg.multi_dot, np.stack, np.vstack], 1)
OF_SEQUENCES[np.select] = 2
# For these a list of integers is an array, where for others it is a shape or a list of axes.
_OF_ARRAYS = """
    append clip convolve correlate cross delete digitize dot einsum inner insert interp kron linalg.solve outer polyval
    searchsorted take vdot where
""".split()  # noqa: SIM905
OF_ARRAYS = frozenset(_named(np, x) for x in _OF_ARRAYS)
# Their further arguments are options, even if they are floats.
LEADING_OPERANDS = {np.linalg.norm: 1}


def _norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    """Drag goes as `norm(v) * v`, whose derivative at rest is zero and not NaN."""
    if ord is not None and (ord != 2 or (x.ndim > 1 and not isinstance(axis, int))):
        return jnp.linalg.norm(x, ord, axis, keepdims)
    return flat_root(jnp.sum((x * x.conj()).real, axis, keepdims=keepdims))


def _exprel(x: Array) -> Array:
    with jax.named_scope(CONTINUOUS):
        is_small = abs(x) < 1e-4
        far = jnp.where(is_small, 1, x)
        return jnp.where(is_small, 1 + x * (1 / 2 + x * (1 / 6 + x / 24)), jnp.expm1(far) / far)


def _power(x: Any, y: Any) -> Array:
    return lax.integer_pow(jnp.asarray(x), int(y)) if type(y) is float and y in range(-9, 10) else jnp.power(x, y)


FUNCTIONS[np.linalg.norm] = _norm
# By name, so that `scipy.special` need not be imported.
_SPECIAL = """
    beta betainc betaln digamma entr erf erfc erfinv exp1 expi expit gamma gammainc gammaincc gammaln i0 i0e i1 i1e
    log_ndtr logit ndtr ndtri rel_entr xlog1py xlogy
""".split()  # noqa: SIM905
_UFUNCS: dict[str, Any] = {x: getattr(special, x) for x in _SPECIAL}
_UFUNCS |= {"psi": special.digamma, "exprel": _exprel, "power": _power}
_UFUNCS |= {"clip": jnp.clip, "exp10": lambda x: 10.0**x, "rgamma": lambda x: 1 / special.gamma(x)}
_UFUNCS |= {"log_expit": jax.nn.log_sigmoid, "erfcx": lambda x: 2 * jnp.exp(x * x + special.log_ndtr(-(2**0.5) * x))}


@functools.cache
def ufunc_rule(ufunc: np.ufunc) -> Callable[..., Array] | None:
    """JAX's own ufuncs take long to hash."""
    rule = _UFUNCS.get(ufunc.__name__) or getattr(jnp, ufunc.__name__, None)
    return rule and functools.partial(rule)


@functools.cache
def keeps_doubles(ufunc: np.ufunc) -> bool:
    return "d" * ufunc.nin + "->d" in ufunc.types and not ufunc.signature and ufunc_rule(ufunc) is not None


REDUCTIONS = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}
REDUCTIONS |= {np.logical_and: np.all, np.logical_or: np.any}

_RENAMED = {f"a{x}": f"arc{x}" for x in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")}
_RENAMED |= {"pow": "float_power", "fabs": "absolute", "phase": "angle"}
_SAME = "cbrt copysign cos cosh degrees exp exp2 expm1 fmod isfinite isinf isnan log10 log1p log2 radians sin sinh sqrt"
MATH: dict[str, Callable[..., Any]] = {x: getattr(np, _RENAMED.get(x, x)) for x in (*_RENAMED, *_SAME.split())}
MATH |= {"tan": np.tan, "tanh": np.tanh, "fsum": sum, "prod": math.prod}
MATH |= {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}
MATH["log"] = lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base)
MATH["hypot"] = lambda *x: functools.reduce(np.hypot, x, 0.0) if len(x) != 2 else np.hypot(*x)
MATH["dist"] = lambda p, q: MATH["hypot"](*(a - b for a, b in zip(p, q, strict=True)))
MATH["isclose"] = lambda a, b, rel_tol=1e-9, abs_tol=0.0: (
    abs(a - b) <= np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
)
# The functions of `math` that NumPy lacks.
SPECIAL_MATH = {"erf": special.erf, "erfc": special.erfc, "gamma": special.gamma, "lgamma": special.gammaln}
# What each raises, and where.
MATH_ERRORS: dict[str, tuple[type[Exception], Callable[..., Any]]] = {
    **dict.fromkeys(("log", "log10", "log2"), (ValueError, lambda x, *_: x <= 0)),
    **dict.fromkeys(("acos", "asin"), (ValueError, lambda x: abs(x) > 1)),
    **dict.fromkeys(("exp", "expm1"), (OverflowError, lambda x: x > math.log(np.finfo(float).max))),
    **dict.fromkeys(("cosh", "sinh"), (OverflowError, lambda x: abs(x) > math.acosh(np.finfo(float).max))),
    "acosh": (ValueError, lambda x: x < 1),
    "atanh": (ValueError, lambda x: abs(x) >= 1),
    "log1p": (ValueError, lambda x: x <= -1),
    "pow": (ValueError, lambda x, y: (x < 0 and y % 1 != 0) or (x == 0 and y < 0)),
    "sqrt": (ValueError, lambda x: x < 0),
}


def _power_of_floored(x: Any, y: Any) -> Array:
    is_flat = (x == 0) & (jnp.asarray(y) > 0) & (jnp.asarray(y) < 1)
    return jnp.where(is_flat, 0, _power(jnp.where(is_flat, 1, x), y))


# Where `max(y, 0)` is flat, so is its root. The chain rule would multiply zero by infinity.
FLOORS = frozenset({ufunc_rule(np.maximum), ufunc_rule(np.fmax), jnp.clip, jnp.where})
OF_FLOORED: dict[Any, Any] = {ufunc_rule(np.sqrt): flat_root}
OF_FLOORED |= dict.fromkeys(map(ufunc_rule, (np.power, np.float_power)), _power_of_floored)
