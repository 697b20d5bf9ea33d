"""Each elementwise rule against NumPy, SciPy, `math` or `cmath`, on awkward numbers of every dtype."""

import itertools
import re

import jax
import numpy as np
import pytest

from odesolve import solve_ivp
from odesolve._numpy import ufuncs
from odesolve._numpy.libraries import scalar_math
from odesolve._numpy.signatures import DOMAINS, SPECIAL, UFUNCS
from tests.recorder.harness import MODULES, are_close, batches, calls_in, check, check_refused, lines

RANDOM = np.random.default_rng(0)
REALS = [0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 2, -2, 3, -3, 0.1, 0.3, -0.7, 0.999, 8, 27, -27, 100, 1000, -1000]
REALS += [1e-5, -1e-9, 1e-300, -1e-300, 1e9, -1e9, 1e300, -1e300, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, -2, 3, -3, 7, 8, 27, -27, 64, 100, 1000]
COMPLEX = [0, 1, -1, 1j, -1j, 2, -2, 2j, -2j, 0.5, -0.5j, 1 + 1j, 1 - 2j, -2.5 + 0.5j, -3 - 4j, 0.1 + 0.1j, 30 - 1j]


def rows(values, dtype):
    """An ordinary row, which lies in the domain of nearly every function, and then the awkward one."""
    ordinary = RANDOM.uniform(0.1, 0.9, (2, len(values)))
    ordinary = ordinary[0] + 1j * ordinary[1] if dtype is complex else ordinary[0]
    with np.errstate(over="ignore"):
        return np.array([ordinary, values]).astype(dtype)


# The first of each pair is a row and the second a column, so that a function of both meets every pair of values.
POOLS = {"ab": (REALS, float), "fg": (REALS, np.float32), "ij": (INTEGERS, int), "pq": ([0, 1], bool)}
POOLS |= {"zw": (COMPLEX, complex), "uv": ([0, 1, 2, 7, 200, 255], np.uint8)}
ARRAYS = {pair[0]: rows(*pool) for pair, pool in POOLS.items()}
ARRAYS |= {pair[1]: rows(*pool)[..., None] for pair, pool in POOLS.items()}
ARRAYS |= {"o": rows(REALS[::-1], float), "of": rows(REALS[::-1], np.float32), "oi": rows(INTEGERS[::-1], int)}
ARRAYS |= {"m": RANDOM.normal(size=(2, 3, 4)), "om": RANDOM.normal(size=(2, 3, 4)), "ov": RANDOM.normal(size=(2, 4))}

# Most rules are good to a few units in the last place. XLA's formulas for some lose more, and special functions most.
ULPS = {"special|gamma|erf": 10_000, r"atanh|arctanh|\.cosh|\.sinh|power\(z": 512, "": 16}
# The sign of a zero is not compared for these. That of a maximum depends on the processor.
UNSIGNED = r"special|gamma|max|min|\.sign\(|floor_divide|remainder|//|%|\*\* 0.5"


def agree(case, found, expected, dtype):
    ulps = next(x for names, x in ULPS.items() if re.search(names, case.text)) if dtype.char in "dD" else ULPS[""]
    if dtype.kind == "c":
        return are_close(found, expected, dtype, 4 * ulps)
    has_sign = (expected == 0) & (not re.search(UNSIGNED, case.text))
    return are_close(found, expected, dtype, ulps) & ~(has_sign & (np.signbit(found) != np.signbit(expected)))


def takes(fn, names):
    """Whether NumPy has a loop for these operands."""
    try:
        with np.errstate(all="ignore"):
            fn(*(ARRAYS[name][0] for name in names))
    except TypeError:
        return False
    return True


# These have no rule for some kinds of dtype, which are given by an operand of each.
REFUSED_FOR = {"reciprocal": "ipu"} | dict.fromkeys(("fmax", "fmin", "maximum", "minimum", "sign"), "z")


def calls(module, names, operands):
    """Each of these ufuncs that takes the `operands`, or the first of them."""
    for name in sorted(names):
        fn = getattr(eval(module, dict(MODULES)), name)
        if fn.nin <= 2 and not fn.signature and takes(fn, operands[: fn.nin]):
            is_refused = operands[0] in REFUSED_FOR.get(name, "") and takes(fn, operands[0] * fn.nin)
            yield f"{module}.{name}({', '.join(operands[: fn.nin])})", is_refused


def accepted(*args):
    return [text for text, is_refused in calls(*args) if not is_refused]


WITH_CUTS = "sqrt", "log", "log10", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"
BINARY = {name for name in UFUNCS if getattr(np, name).nin == 2}
OF_ARRAYS = {
    "doubles": [x.replace("arccosh(a)", "arccosh(a + 1)") for x in accepted("np", UFUNCS, "ab")],
    "singles": accepted("np", UFUNCS, "fg"),
    "integers": [*accepted("np", UFUNCS, "ij"), "np.power(i, abs(j))"],
    "flags": accepted("np", UFUNCS, "pq"),
    "complex": accepted("np", UFUNCS, "zw"),
    "mixed": accepted("np", BINARY, "fj") + accepted("np", BINARY, "uj"),
    "special": [*accepted("scipy.special", SPECIAL - set(DOMAINS) | {"cbrt", "exp2", "expm1", "log1p"}, "ab")],
    "special in a domain": lines("""
        scipy.special.beta(abs(m), 2.5) ; scipy.special.betaln(abs(m) * 99, abs(m[0]))
        scipy.special.beta(2, abs(i) + 1)
        scipy.special.gammainc(abs(m) * 9, abs(m[0])) ; scipy.special.gammaincc(2.5, abs(a[:-1]))
        scipy.special.gammainc(3, abs(i)) ; scipy.special.betainc(2, 0.5, abs(np.tanh(m))) ; scipy.special.expi(m * 25)
    """),
    "special of others": lines("""
        scipy.special.erf(i) ; scipy.special.expit(i) ; scipy.special.gamma(i) ; scipy.special.exprel(p)
        scipy.special.gamma(f) ; scipy.special.erfcx(f) ; scipy.special.xlogy(i, g) ; scipy.special.logit(f)
    """),
    "known operands": lines("""
        a ** 2 ; a ** 3.0 ; a ** -1 ; a ** -2 ; a ** 0 ; a[:-2] ** 0.5
        a ** -0.5 ; a ** 1.5 ; a ** 10 ; 2 ** a ; 10.0 ** a
        0 ** a ; i ** 2 ; i ** 0.5 ; i ** -1.0 ; 2 ** abs(i) ; f ** 2 ; z ** 2 ; z ** -1 ; z ** 0.5 ; z ** 0
        np.maximum(a, 0) ** 0.5 ; np.sqrt(np.maximum(a, 0)) ; np.float_power(np.maximum(f, 0), 2) ; np.fmax(a, 0) ** b
        f * 0.1 ; f + 1 ; f > 0.1 ; f == 0.3 ; f * np.float64(0.1) ; f * np.int64(3) ; f * 1j ; i / 2 ; i // 2 ; i % -3
        i * 0.5 ; i > 0.5 ; i + True ; u + 1 ; u * 2 ; u > -1 ; u == 256 ; u / 300 ; p + 1 ; p * 0.5 ; p & True ; 1 - p
        a % 1 ; a // 0.1 ; a % 0.1 ; i / 0 ; a * 0 ; a + 0 ; 0 / a ; a / 3 ; np.heaviside(a, 0.5) ; np.copysign(1, a)
        np.add(m, [1, 2, 3, 4]) ; np.multiply([m[0, 0], 2], (m[0, 1], True)) ; np.sin([m[0, 0], 1]) ; np.exp(a[:0])
        np.sqrt(np.asarray(a[4])) ; np.arctan2(a[1], -1) ; np.logical_and(a, 2) ; np.logical_or(0, a)
    """),
    "exact": lines("""
        np.floor(np.log10(a)) ; np.ceil(np.log10(a)) ; np.floor(np.log2(a)) ; np.exp2(i) % 1 == 0
        np.floor(np.sqrt(a)) ; np.floor(10.0 ** (i % 9)) ; np.floor(scipy.special.exp10(i % 9)) ; np.floor(i / j)
        np.floor(i[5] * 49.0 / 49) ; np.floor(np.hypot(3 * i, 4 * i))
        np.floor(i[5] * 49 / 49) ; np.floor(a[14] / 0.1) ; np.floor(scipy.special.gamma(i % 12 + 1))
    """),
    "branch cuts": [f"np.{name}(z.conj())" for name in WITH_CUTS]
    + ["z.conj() ** 0.5", "np.angle(z.conj())", "np.sinh(z * 1e-9)"],
    "products": lines("""
        np.matmul(m, m.T) ; m @ m[0] ; m[0] @ m[1] ; m[None] @ m.T ; m[:, :0] @ m.T[:0] ; i @ j ; p @ q ; z @ w ; u @ v
        [1, 2, 3] @ m ; i[:4] @ m.T.astype(np.float32) ; np.vecdot(m, m[0]) ; np.vecdot(z, w.T) ; np.vecdot(p, q.T)
    """),
    "options": lines("""
        np.add(a, 1, o) ; np.sin(a, o) ; np.sin(a, out=o) ; np.sin(a, out=(o,)) ; np.sin(a, None) ; np.add(a, 1, out=of)
        np.add(m[0, 0], 1, out=o) ; np.greater(a, 0, out=o) ; np.add(i, 1, out=oi) ; np.matmul(m[:, 0], m, out=ov)
        np.divide(1, a, out=o, where=a != 0) ; np.sqrt(a, o, where=a > 0) ; np.add(a, 1, out=o, where=False)
        np.add(m, 1, out=om, where=[True, False, True, False]) ; np.add(i, 1, out=oi, where=i > 0)
        np.add(m[0, 0], 2.0, out=om, where=m > 0) ; np.multiply(f, 0.1, out=of, where=f > 0)
        np.multiply(f, 0.1, out=o, where=f > 0) ; np.add(oi, 1, out=oi, where=np.True_) ; np.log(a, out=o, where=True)
        np.add(i, j, dtype=float) ; np.multiply(i, 0.1, dtype=np.float32) ; np.sqrt(a, dtype=complex).imag > 0
        np.array(z, bool) ; np.add(p, q, dtype=int) ; np.divide(i, 2, dtype="f4") ; np.add(a, 1, dtype=None)
    """),
    "methods": lines("""
        np.add.reduce(m) ; np.add.reduce(m, 1) ; np.add.reduce(m, axis=None) ; np.add.reduce(m, axis=-1, keepdims=True)
        np.add.reduce(m, out=ov) ; np.add.reduce(p) ; np.add.reduce(u, dtype=float) ; np.add.reduce([m[0, 0], 1])
        np.add.reduce(a[:0]) ; np.multiply.reduce(m) ; np.maximum.reduce(m, -1) ; np.maximum.reduce(a)
        np.minimum.reduce([a, -a]) ; np.logical_and.reduce(m > 0) ; np.logical_or.reduce([a, a])
        np.add.accumulate(m) ; np.add.accumulate(m, 1) ; np.multiply.accumulate(m, axis=-1) ; np.add.accumulate(p)
        np.add.accumulate(m, out=om) ; np.subtract.outer(a, a) ; np.multiply.outer(m, [1, 2]) ; np.add.outer(2.0, a)
        np.greater.outer(i, a[4]) ; np.multiply.outer(m[:, 0], m[0], out=om)
        np.add.at(ov, [0, 0, -1], m[:, 0]) or 0 ; np.subtract.at(om, ([0, 0], [1, 1]), m[0, 0]) or 0
        np.add.at(ov, i % 4, 1) or 0 ; np.add.at(om, 1, m[0]) or 0 ; np.subtract.at(ov, [0, 0, 1, 2, 3, 3], u) or 0
        np.subtract.at(ov, [1, 1], p) or 0 ; np.add.at(oi, [1, 1], [2, 3]) or 0 ; np.add.at(ov, slice(2), m[0, :2]) or 0
    """),
}
REFUSED = [text for x in POOLS for text, is_refused in calls("np", UFUNCS, x) if is_refused]
REFUSED += lines("""
    scipy.special.erf(z) ; scipy.special.betainc(a, 1, a)
    np.nextafter(a, b) ; np.modf(a) ; np.add(a, b, casting="unsafe")
    np.subtract.reduce(a) ; np.maximum.accumulate(a) ; np.add.reduce(a, initial=1) ; np.add.reduceat(a, [0, 2])
    np.multiply.at(o, [0], 2) or 0 ; np.add.reduce(a, where=a > 0) ; np.vecdot(m, m, axis=0)
""")


@pytest.mark.parametrize("cases", batches(OF_ARRAYS, quick={"doubles", "options"}))
def test_ufuncs_agree(cases):
    check(cases, ARRAYS, agree)


@pytest.mark.slow
def test_a_whole_cube_root_is_exact():
    """NumPy is no reference here: its own is exact only on some processors."""
    roots = np.arange(-10.0, 11)

    def rate(t, y, cubes):
        return np.floor(np.cbrt(cubes)) + np.ceil(np.cbrt(cubes))

    final = jax.jit(lambda cubes: solve_ivp(rate, (0, 1), 0 * roots, "RK45", [1], args=(cubes,)).y[:, 0])
    np.testing.assert_allclose(final(roots**3), 2 * roots)


@pytest.mark.parametrize("case", REFUSED)
def test_a_ufunc_without_a_rule_is_refused(case):
    check_refused(case, ARRAYS)


def scalars(values, count):
    """An ordinary point, and then every choice of so many of the `values`."""
    return np.array([(0.4, 0.7)[:count], *itertools.product(values, repeat=count)]).T


ONE = dict(zip("x", scalars([*REALS, 5, 23, 171, 172, 709, 711], 1), strict=True))
TWO = dict(zip("xy", scalars([0, -0.0, 1, -1, 0.5, -2.5, 2, 10, 1000, 1e-300, 1e300, np.inf, np.nan], 2), strict=True))
OF_TWO = lines("""
    math.atan2(x, y) ; math.copysign(x, y) ; math.fmod(x, y) ; math.pow(x, y) ; math.log(x, y) ; math.hypot(x, y)
    math.hypot(x, y, 2) ; math.hypot(x) ; math.dist([x, 1], (y, 3)) ; math.dist([x], [y]) ; math.isclose(x, y)
    math.isclose(x, y, rel_tol=0.5) ; math.isclose(x, y, abs_tol=1) ; math.prod([x, y, 2]) ; math.prod([x], start=y)
    math.fsum([x, y, 1]) ; math.fsum([x, y, -x]) ; math.pow(2, x) ; math.pow(x, 2) ; math.log(x, 10) ; math.log(8, y)
    math.sqrt(x > y) ; math.prod([x > 0, y > 0])
""")
NAMES = sorted(set(scalar_math.FUNCTIONS) - {name for case in OF_TWO for name, _ in calls_in(case)} | {"math.log"})
OF_ONE = [f"{name}(x{' + 1' * (name == 'math.acosh')})" for name in [*NAMES, "math.sqrt"] if name.startswith("math.")]
OF_ONE += lines("math.floor(math.log10(x)) ; math.gamma(abs(x) % 9 // 1 + 1) % 1 == 0 ; math.exp(x > 0)")
OF_COMPLEX = [f"{name}(z)" for name in NAMES if name.startswith("cmath.")]
OF_COMPLEX += lines("cmath.sqrt(z.real) ; cmath.log(z, 2) ; cmath.phase(z.real)")
OF_SCALARS = {"one": (OF_ONE, ONE), "two": (OF_TWO, TWO), "complex": (OF_COMPLEX, {"z": np.r_[0.4 + 0.7j, COMPLEX]})}


@pytest.mark.parametrize("batch", batches(OF_SCALARS, quick=()))
def test_math_agrees(batch):
    check(*batch, agree)


def caught(fn, *args):
    try:
        return fn(*args)
    except ValueError:
        return -1.0
    except OverflowError:
        return -2.0
    except ZeroDivisionError:
        return -3.0


@pytest.mark.slow
def test_an_error_of_math_can_be_caught():
    names = sorted({*scalar_math._OUTSIDE, *scalar_math._TOO_LARGE})
    cases = [f"caught(math.{name}, x{', y' * (name in ('fmod', 'log', 'pow'))})" for name in names]
    points = dict(zip("xy", scalars([0, 1, -1, 0.5, -2.5, 2, 171, 172, 709, 711, 1024], 2), strict=True))
    check(cases, points, agree, caught=caught)
    check_refused("caught(cmath.log, x)", points, caught=caught)


def test_every_elementwise_rule_has_a_case():
    cases = [*itertools.chain(*OF_ARRAYS.values()), *OF_ONE, *OF_TWO, *OF_COMPLEX]
    rules = {f"np.{name}" for name in UFUNCS} | {f"scipy.special.{name}" for name in SPECIAL}
    rules |= {f"np.{fn.__name__}.reduce" for fn in ufuncs._REDUCTIONS}
    rules |= {f"np.{fn.__name__}.accumulate" for fn in ufuncs._ACCUMULATIONS}
    assert not (rules | set(scalar_math.FUNCTIONS)) - {name for case in cases for name, _ in calls_in(case)}
