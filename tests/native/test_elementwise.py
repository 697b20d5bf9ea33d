"""Every elementwise primitive against XLA on awkward numbers: as scalars, in lanes and in vectors."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

from odesolve._core.power import single_power
from odesolve._native.complexes import COMPLEX
from odesolve._native.elementwise import ELEMENTWISE
from tests.native.harness import alone, batched, needs_native, same

pytestmark = needs_native
FORMS = {"scalars": functools.partial(batched, lanes=1), "lanes": functools.partial(batched, lanes=8), "vectors": alone}
forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array(
            [x for x in (0, 1, -1, 2, -2, 7, -7, 8, 31, 32, 63, 64, 100, low, low + 1, high) if x >= low], dtype
        )
    sizes = [0, 1e-20, 1e-3, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 20, 100, 750, 3e9, 1e19, 2e19, np.finfo(dtype).max, np.inf]
    return np.array([np.nan, *sizes, *(-np.array(sizes))], dtype)


def named(names):
    return {name: getattr(lax, name) for name in names.split()}


def with_constant(fn, *numbers):
    """The compiler folds these."""
    sides = {f"{fn.__name__}(x, {c})": lambda x, _, c=c: fn(x, jnp.asarray(c).astype(x.dtype)) for c in numbers}
    return sides | {f"{fn.__name__}({c}, x)": lambda x, _, c=c: fn(jnp.asarray(c).astype(x.dtype), x) for c in numbers}


def unary(functions):
    return {name: lambda x, _, fn=fn: fn(x) for name, fn in functions.items()}


def conversions():
    return unary(
        {
            new: functools.partial(lax.convert_element_type, new_dtype=new)
            for new in (*INTEGERS, "bool", "float32", "float64")
        }
    )


COMPARISONS = named("eq ne lt le gt ge max min") | {"select": lambda x, y: lax.select(x < y, x, y)}
EXACT = COMPARISONS | conversions() | named("add sub mul div rem") | unary(named("neg sign square"))
EXACT |= (
    {"clamp": lambda x, y: lax.clamp(y, x, lax.full_like(x, 2))}
    | with_constant(lax.max, 0, 1)
    | with_constant(lax.min, 0, 1)
)
EXACT |= with_constant(lax.mul, 0, 1, -1) | with_constant(lax.div, 0, 1, 2)
FLOATS = EXACT | unary(named("abs floor ceil round is_finite sqrt")) | named("nextafter")
FLOATS |= unary({"even": jnp.round, "bits": lambda x: lax.bitcast_convert_type(jnp.where(x == x, x, 0), np.uint16)})
FLOATS |= {"total order": lambda x, y: jnp.searchsorted(jnp.array([-1.0, 0, 2], x.dtype), x, method="scan_unrolled")}
FLOATS |= {name: getattr(lax, f"{name}_p").bind for name in ("eq_to", "le_to", "lt_to")}
BITS = named("bitwise_and bitwise_or bitwise_xor") | unary(named("bitwise_not"))
WHOLE = EXACT | BITS | named("shift_left shift_right_logical shift_right_arithmetic") | unary(named("population_count"))
WHOLE |= {
    "cube": lambda x, _: x**3,
    "abs": lambda x, _: abs(x),
    "cases": lambda x, y: lax.select_n(jnp.int32(x % 3), x, y, x + y),
}
ROUNDED = named("pow atan2") | with_constant(lax.pow, -1.5, -1, -0.5, 0, 0.5, 1.5, 2, 2.5, 3)
ROUNDED |= unary(
    named("acos acosh asin asinh atan atanh cbrt cos cosh erf erfc exp exp2 expm1 log log1p logistic rsqrt")
)
ROUNDED |= unary(named("sin sinh tan tanh") | {f"**{n}": functools.partial(lax.integer_pow, y=n) for n in (-3, 0, 5)})
ROUNDED |= unary({"log2": jnp.log2}) | {"slope of tanh": lambda x, y: jax.jvp(jnp.tanh, (jnp.clip(x, -2, 2),), (y,))[1]}


def agree(functions, form, operands, **options):
    def everything(*x):
        return [fn(*x) for fn in functions.values()]

    for name, got, expected in zip(functions, form(everything)(*operands), jax.jit(everything)(*operands), strict=True):
        same(got, expected, name=name, **options)


def pairs(values):
    return [np.array(x) for x in zip(*itertools.product(values, repeat=2), strict=True)]


@forms
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exact_operations_on_floats(dtype, form):
    agree(FLOATS, form, pairs(awkward(dtype)))


@forms
@pytest.mark.skipif(not hasattr(lax, "fma"), reason="This JAX has no fused multiply-add.")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_fused_multiply_add_rounds_once(dtype, form):
    x, y = pairs(awkward(dtype))
    agree(named("fma fmuladd"), form, [x, y, -y[::-1]])
    eps = np.full(9, np.finfo(dtype).eps)
    same(*form(lambda *x: [lax.fma(*x)])(1 + eps, 1 - eps, -np.ones_like(eps)), -(eps**2))


@forms
@pytest.mark.parametrize(
    "dtype", [pytest.param(x, marks=() if x in ("int32", "uint64") else pytest.mark.slow) for x in INTEGERS]
)
def test_integers(dtype, form):
    agree(WHOLE, form, pairs(awkward(dtype)))


@forms
def test_booleans(form):
    agree(COMPARISONS | BITS | conversions(), form, [np.tile(x, 3) for x in pairs(awkward("bool"))])


@forms
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounded_operations(dtype, form):
    """XLA's own are the less accurate: its `exp2` and `sinh` go through `exp`."""
    agree(ROUNDED, form, pairs(awkward(dtype)), ulps=800)


@forms
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_functions(dtype, form):
    x = np.array([np.nan, np.inf, -7.3, -2, -0.999, -0.4, 1e-9, 0.05, 0.45, 0.6, 0.9999, 1, 2.7, 30, 1e6], dtype)
    agree(named("digamma erf_inv"), form, [x], ulps=3000, signed_zeros=False)
    x = np.where(x == x[10], 0.99, x)  # JAX 0.10 loses digits near the zeros of `lgamma`, and so does SciPy very near.
    same(*form(lambda x: [lax.lgamma(x)])(x), scipy.special.gammaln(x.astype(float)).astype(dtype), 4000)


@forms
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers(dtype, form):
    values = np.array([1, -2, 1j, -0.3j, 0.3 + 0.4j, -3 + 2j, -1.5 - 0.7j, 0.05 + 0.02j, 9 - 4j], dtype)
    functions = named("add sub mul div pow eq ne") | {
        "**": lambda x, _: x**-3,
        "narrow": lambda x, _: x.astype("complex64") * 1,
    }
    functions |= unary(
        named("abs conj cos cosh exp expm1 log log1p neg real imag rsqrt sign sin sinh sqrt square tan tanh")
    )
    functions |= {"one_minus_square": lambda x, y: jax.jvp(jnp.tanh, (x / 9,), (y,))[1]}
    assert set(COMPLEX) - set(functions) == {"convert_element_type", "dot_general", "integer_pow"}
    agree(functions, form, pairs(values), ulps=200, signed_zeros=False)
    ends = np.array([0, 1e30 + 1e30j, 1e-30j, np.nan], dtype)
    agree(
        unary(named("abs sqrt sign")) | {"div": lambda x, y: (1 + 2j) / (x + y)},
        form,
        [ends, 1 + ends],
        ulps=8,
        signed_zeros=False,
    )


def test_no_primitive_is_left_out():
    tested = set()
    for dtype, functions in (("float64", FLOATS | ROUNDED), ("int32", WHOLE)):
        for fn in functions.values():
            tested |= set(str(jax.make_jaxpr(fn)(*np.ones(2, dtype))).replace("[", " ").split())
    elsewhere = {
        "add_any",
        "fma",
        "fmuladd",
        "lgamma",
        "log2",
        "odesolve_power",
        "odesolve_quantile",
        "odesolve_rarely",
        "odesolve_softplus_rest",
        "odesolve_threefry",
        "one_minus_square",
    }
    assert set(ELEMENTWISE) - tested <= elsewhere


def spread_over(low, high, dtype, signed=True):
    random = np.random.default_rng(0)
    sizes = np.concatenate([np.geomspace(low, high, 10_000), random.uniform(0, min(high, 10), 10_000)])
    return (sizes * (random.choice([-1, 1], len(sizes)) if signed else 1)).astype(dtype)


def ulps(got, exact):
    return np.abs((np.asarray(got) - exact) / np.spacing(exact.astype(got.dtype)))


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="The reference needs a long double.")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_our_own_functions_are_within_four_ulps(dtype):
    reach = 0.98 * np.log(np.finfo(dtype).max)
    cases = dict.fromkeys(("exp", "expm1", "tanh"), spread_over(1e-12, reach, dtype))
    cases |= dict.fromkeys(("sin", "cos", "tan"), spread_over(1e-12, 1e12, dtype))
    cases |= {"log": spread_over(1e-30, 1e30, dtype, False), "log1p": np.expm1(spread_over(1e-12, 12, dtype))}
    for name, x in cases.items():
        (got,) = alone(lambda x, name=name: [getattr(lax, name)(x)])(x)
        assert ulps(got, getattr(np, name)(x.astype(np.longdouble))).max() <= 4, name
    x = spread_over(1e-8, 1e8, dtype, False)
    exponents = np.random.default_rng(1).permutation(cases["exp"])
    y = (exponents / np.log(x)).astype(dtype)
    (got,) = alone(lambda x, y: [x**y])(x, y)
    assert np.all(ulps(got, x.astype(np.longdouble) ** y) <= 4 + abs(exponents) / 32)


@forms
def test_softplus_in_single_precision(form):
    x = spread_over(1e-12, 85, "float32")
    (got,) = form(lambda x: [jax.nn.softplus(x)])(x)
    assert ulps(got, np.logaddexp(x.astype(float), 0)).max() <= 4
    agree(unary({"softplus": jax.nn.softplus}) | {"logaddexp": jnp.logaddexp}, form, pairs(awkward("float32")), ulps=8)


@pytest.mark.parametrize("lanes", [1, 8])
def test_the_power_for_step_sizes(lanes):
    x = np.r_[0, 1, np.inf, np.nan, np.geomspace(1e-12, 1e12, 300)]
    for exponent in (-0.2, 0.5, 0):

        def powers(x, y, known=exponent):
            return [single_power(x, y), single_power(x, known), single_power(jnp.sqrt(x * x), known)]

        for got in batched(powers, lanes)(x, np.full_like(x, exponent)):
            with np.errstate(divide="ignore"):
                np.testing.assert_allclose(got, x**exponent, rtol=2e-6)
