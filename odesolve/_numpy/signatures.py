"""The calls of NumPy and SciPy that have a rule in `lowering`, with the arguments that each may be given."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

UFUNCS = frozenset(
    """
    absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or bitwise_xor cbrt ceil
    conjugate copysign cos cosh deg2rad degrees divide equal exp exp2 expm1 fabs float_power floor floor_divide fmax
    fmin fmod greater greater_equal heaviside hypot invert isfinite isinf isnan less less_equal log log10 log1p log2
    logaddexp logaddexp2 logical_and logical_not logical_or logical_xor matmul maximum minimum multiply negative
    not_equal positive power rad2deg radians reciprocal remainder rint sign sin sinh sqrt square subtract tan tanh trunc
    vecdot
    """.split()  # noqa: SIM905
)
# Those of `scipy.special` whose rules hold only in these domains. Elsewhere the recorded function gives NaN.
DOMAINS: dict[str, Callable[..., Any]] = {
    "beta": lambda a, b: (a > 0) & (a < 1e5) & (b > 0) & (b < 1e5),
    "betainc": lambda a, b, x: (a > 0) & (a < 1e3) & (b > 0) & (b < 1e3) & (x >= 0) & (x <= 1),
    "gammainc": lambda a, x: (a > 0) & (a < 1e4) & (x >= 0),
}
DOMAINS |= {"betaln": DOMAINS["beta"], "gammaincc": DOMAINS["gammainc"]}
# All those of `scipy.special`. They are for real arguments.
SPECIAL = frozenset(DOMAINS).union(
    """
    entr erf erfc erfcx erfinv exp1 exp10 expi expit exprel gamma gammaln i0 i0e i1 i1e log_expit log_ndtr logit ndtr
    ndtri psi rel_entr rgamma xlog1py xlogy
    """.split()  # noqa: SIM905
)
_ALSO_NUMPYS = frozenset({"cbrt", "exp2", "expm1", "log1p"})

# Each function's parameters, in NumPy's order. Those before `/` are passed on by position.
#   x      An array.               [x]    A sequence of arrays.       *x     Any number of arrays.
#   x=     A known option.         x=a|b  One of these words.         -x     It must be left out.
_REDUCTION, _TRANSFORM = "a / axis= dtype= out keepdims=", "a / n= axis= norm="
_SIGNATURES = {
    **dict.fromkeys(("all", "any", "amax", "amin", "argmax", "argmin", "max", "min", "ptp"), "a / axis= out keepdims="),
    **dict.fromkeys(("nanmax", "nanmin"), "a / axis= out keepdims="),
    **dict.fromkeys(("mean", "nanmean", "nansum", "prod", "sum"), _REDUCTION),
    **dict.fromkeys(("std", "var"), "a / axis= dtype= out ddof= keepdims="),
    **dict.fromkeys(("cumprod", "cumsum"), "a / axis= dtype= out"),
    **dict.fromkeys(("allclose", "isclose"), "a b / rtol= atol= equal_nan="),
    **dict.fromkeys(("around", "round"), "a / decimals= out"),
    **dict.fromkeys(("argsort", "sort"), "a / axis="),
    **dict.fromkeys(("array_split", "split"), "ary indices_or_sections= / axis="),
    **dict.fromkeys(("hsplit", "vsplit"), "ary indices_or_sections= /"),
    **dict.fromkeys(("atleast_1d", "atleast_2d", "i0", "sinc"), "x /"),
    **dict.fromkeys(("fliplr", "flipud"), "m /"),
    **dict.fromkeys(("imag", "real"), "val /"),
    **dict.fromkeys(("column_stack", "hstack", "vstack"), "[tup] /"),
    **dict.fromkeys(("concatenate", "stack"), "[arrays] / axis= out"),
    **dict.fromkeys(("convolve", "correlate"), "a v / mode=full|same|valid"),
    **dict.fromkeys(("dot", "outer"), "a b / out"),
    **dict.fromkeys(("inner", "kron", "vdot", "linalg.solve"), "a b /"),
    **dict.fromkeys(("tril", "triu"), "m / k="),
    "angle": "z / deg=",
    "append": "arr values / axis=",
    "broadcast_to": "array shape= /",
    "count_nonzero": "a / axis= keepdims=",
    "cross": "a b / axisa= axisb= axisc= axis=",
    "cumulative_sum": "x / axis= dtype= out include_initial=",
    "delete": "arr obj= / axis=",
    "diag": "v / k=",
    "diagonal": "a / offset= axis1= axis2=",
    "diff": "a / n= axis= prepend append",
    "ediff1d": "ary / to_end to_begin",
    "einsum": "subscripts= *operands / optimize=",
    "expand_dims": "a axis= /",
    "flip": "m / axis=",
    "full": "shape= fill_value / dtype=",
    "insert": "arr obj= values / axis=",
    "interp": "x xp fp / left right period=",
    "linspace": "start stop / num= endpoint= -retstep -dtype axis=",
    "logspace": "start stop / num= endpoint= base= -dtype axis=",
    "median": "a / axis= out -overwrite_input keepdims=",
    "meshgrid": "*xi / indexing=xy|ij",
    "moveaxis": "a source= destination= /",
    "nan_to_num": "x / -copy nan= posinf= neginf=",
    "pad": "array pad_width= / mode=constant|edge|reflect|symmetric|wrap constant_values",
    "polyval": "p x /",
    "ravel": "a / order=C|F",
    "repeat": "a repeats= / axis=",
    "reshape": "a shape= / order=C|F",
    "roll": "a shift= / axis=",
    "searchsorted": "a v / side=left|right",
    "select": "[condlist] [choicelist] / default",
    "squeeze": "a / axis=",
    "swapaxes": "a axis1= axis2= /",
    "tensordot": "a b / axes=",
    "tile": "A reps= /",
    "trace": "a / offset= axis1= axis2=",
    "transpose": "a / axes=",
    "trapezoid": "y / x dx axis=",
    "where": "condition x y /",
    **{f"fft.{name}": _TRANSFORM for name in ("fft", "ifft", "irfft", "rfft")},
    **{f"fft.{name}{n}": "a / s= axes= norm=" for name in ("fft", "ifft", "irfft", "rfft") for n in "2n"},
    **dict.fromkeys(("fft.fftshift", "fft.ifftshift"), "x / axes="),
    **dict.fromkeys(("linalg.cholesky", "linalg.det", "linalg.inv", "linalg.pinv"), "a /"),
    "linalg.matrix_power": "a n= /",
    "linalg.multi_dot": "[arrays] /",
    "linalg.norm": "x / ord= axis= keepdims=",
}
# The characters of the dtypes that JAX's function converts otherwise than NumPy's does.
_NARROW_INTEGERS = "".join(x for x in np.typecodes["AllInteger"] if np.dtype(x) != int)
REFUSED_DTYPES = {
    **dict.fromkeys(("convolve", "correlate", "cumprod", "cumsum", "cumulative_sum", "trace"), _NARROW_INTEGERS),
    **dict.fromkeys(("all", "any"), np.typecodes["Complex"]),
    "trapezoid": "?" + _NARROW_INTEGERS,
}


class Parameter(NamedTuple):
    name: str
    role: str  # "array", "arrays", "any", "option", "absent" or "out".
    words: tuple[str, ...] = ()  # If there are any, an option must be one of them.


class Signature(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]
    positional: int


def _parameter(text: str) -> Parameter:
    name, equals, words = text.partition("=")
    role = {"[": "arrays", "*": "any", "-": "absent"}.get(name[0], "option" if equals else "array")
    return Parameter(name.strip("[]*-"), "out" if name == "out" else role, tuple(words.split("|")) if words else ())


def _signature(name: str, text: str) -> Signature:
    words = text.split()
    return Signature(name, tuple(_parameter(x) for x in words if x != "/"), words.index("/"))


def named(module: Any, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), module)


# NumPy 2.0 has no `cumulative_sum`.
SIGNATURES = {
    named(np, name): _signature(name, text) for name, text in _SIGNATURES.items() if hasattr(np, name.split(".")[0])
}


@functools.cache
def op_of(ufunc: np.ufunc) -> str | None:
    """Its name, if it has a rule. A ufunc of the user's may have the name of one of NumPy's."""
    name = ufunc.__name__
    if name in UFUNCS and getattr(np, name) is ufunc:
        return name
    return (
        name if name in SPECIAL | _ALSO_NUMPYS and getattr(sys.modules.get("scipy.special"), name, 0) is ufunc else None
    )
