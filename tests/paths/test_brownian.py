"""The law of the Brownian paths, and that a tree is one path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import special, stats

import odesolve as ode
from odesolve._core import random
from tests.common import close

AREAS = ode.BrownianIncrement, ode.SpaceTimeLevyArea, ode.SpaceTimeTimeLevyArea
KEY, SAMPLES = jax.random.key(0), 40_000
each_area = pytest.mark.parametrize("area", AREAS, ids=lambda x: x.__name__)


def moments(area):
    return [np.asarray(getattr(area, name), float) for name in "WHK" if hasattr(area, name)]


def exact_covariance(intervals, order):
    """Of ∫ weight(u) dW over each interval, for the weights that define W, H and K."""
    weights = [np.ones_like, lambda u: 1 / 2 - u, lambda u: 1 / 12 - u / 2 + u**2 / 2][:order]
    x, w = np.polynomial.legendre.leggauss(3)

    def entry(first, f, second, g):
        low, high = max(first[0], second[0]), min(first[1], second[1])
        u, v = ((low - a + (x + 1) / 2 * (high - low)) / (b - a) for a, b in (first, second))
        return max(high - low, 0) * w @ (f(u) * g(v)) / 2

    rows = [(interval, f) for interval in intervals for f in weights]
    return np.array([[entry(*a, *b) for b in rows] for a in rows])


def assert_law(samples, covariance):
    """Each sample correlation has a standard error of at most √(2 / n)."""
    deviations = np.sqrt(np.diag(covariance))
    samples = np.array(samples) / deviations[:, None]
    close(samples @ samples.T / samples.shape[1], covariance / np.outer(deviations, deviations), 0.032)
    assert min(stats.kstest(x, "norm").pvalue for x in samples) > 1e-4


@pytest.mark.parametrize(
    ("area", "t0", "span"), [*((x, 0, 1) for x in AREAS), (AREAS[2], -3e-9, 1e-8), (AREAS[2], 1e9, 7e6)]
)
def test_joint_law_at_any_scale_and_below_the_tolerance(area, t0, span):
    tree = ode.VirtualBrownianTree(t0, t0 + span, 0.2 * span, (SAMPLES,), KEY, area)
    fractions = [(0, 1), (0, 0.3), (0.3, 0.77), (0.2, 0.5), (0.499, 0.502), (0.61, 0.6107), (0.6107, 0.611), (0.9, 1)]
    intervals = [(t0 + a * span, t0 + b * span) for a, b in fractions]
    samples = [x for interval in intervals for x in moments(tree.evaluate(*interval, use_levy=True))]
    assert_law(samples, exact_covariance(intervals, AREAS.index(area) + 1))


@pytest.mark.parametrize(("dtype", "step"), [(np.float32, 2.0**-16), (np.float64, 1e-13)])
def test_short_intervals_lose_no_digits(dtype, step):
    shape = jax.ShapeDtypeStruct((SAMPLES,), dtype)
    tree = ode.VirtualBrownianTree(dtype(0), dtype(1), dtype(step), shape, KEY, ode.SpaceTimeTimeLevyArea)
    ends = dtype(0.7), dtype(0.7) + dtype(step)
    found = tree.evaluate(*ends, use_levy=True)
    assert found.K.dtype == found.dt.dtype == dtype
    assert_law(moments(found), exact_covariance([tuple(map(float, ends))], 3))


@each_area
def test_the_value_is_exact_inside_a_leaf(area):
    tree = ode.VirtualBrownianTree(0, 1, 0.5, (SAMPLES,), KEY, area)
    for t in tree.resolution * np.array([1e-6, 0.3, 0.5]):
        assert_law([tree.evaluate(t)], np.array([[t]]))


def test_paths_from_consecutive_seeds_and_their_steps_are_independent():
    def steps(seed):
        tree = ode.VirtualBrownianTree(0, 4, 0.1, (), jax.random.key(seed))
        return jax.vmap(lambda t: tree.evaluate(t, t + 0.8))(0.8 * jnp.arange(5))

    samples = np.asarray(jax.vmap(steps)(jnp.arange(SAMPLES))).T
    assert_law([*samples, np.roll(samples[0], 1)], 0.8 * np.eye(6))


@each_area
def test_chens_relation(area):
    """Each moment over the whole is a combination of those over two parts, however short they are."""
    tree = ode.VirtualBrownianTree(-1, 2, 0.01, (3,), KEY, area)
    for a, b, c in [(-1, 0.5, 2), (0.1, 0.35, 1.9), (0.3, 0.3 + 1e-9, 0.31), (0.49, 0.5, 0.5001)]:
        whole, first, second = (moments(tree.evaluate(*ends, use_levy=True)) for ends in ((a, c), (a, b), (b, c)))
        covariance = exact_covariance([(a, c), (a, b), (b, c)], len(whole))
        weights = covariance[: len(whole), len(whole) :] / np.diag(covariance)[len(whole) :]
        # The rest of a leaf's noise enters H and K as if it lay at the very end of the interval.
        close(whole[0], first[0] + second[0], 1e-13)
        close(whole, weights @ np.array(first + second), 1e-11)


def test_one_path_however_it_is_asked_for():
    def read(t1, tol, key):
        return ode.VirtualBrownianTree(0.5, t1, tol, (2,), key).evaluate(0.7, 1.3)

    expected, tree = read(2.0, 1e-3, KEY), ode.VirtualBrownianTree(0.5, 2, 1e-3, (2,), KEY)
    close(jax.jit(read)(2.0, 1e-3, KEY), expected, 1e-6)
    close(jax.vmap(read, (None, 0, None))(2.0, jnp.array([1e-3, 1e-9]), KEY), [expected, read(2.0, 1e-9, KEY)], 1e-6)
    close(read(2.0, 1e-3, jax.random.PRNGKey(0)), expected, 1e-14)
    close(read(2.0, 1e-9, KEY), expected, 10 * tree.resolution**0.5)
    close(tree.evaluate(1.3) - tree.evaluate(0.7), expected, 1e-14)
    assert not np.any(tree.evaluate(0.5)) and not np.any(tree.evaluate(0.9, 0.9))
    assert np.isfinite(read(2.0, 1e-3, jax.random.key(0, impl="rbg"))).all()


@pytest.mark.parametrize("unsafe", [False, True])
def test_a_reversed_interval_keeps_only_h(unsafe):
    kind, interval = (ode.UnsafeBrownianPath, ()) if unsafe else (ode.VirtualBrownianTree, (0, 1, 0.01))
    path = kind(*interval, (), KEY, ode.SpaceTimeTimeLevyArea)
    there, back = (path.evaluate(*ends, use_levy=True) for ends in ((0.2, 0.7), (0.7, 0.2)))
    close([back.dt, *moments(back)], [-0.5, -there.W, there.H, -there.K], 1e-15)


@each_area
def test_unsafe_intervals_are_independent(area):
    path, intervals = (
        ode.UnsafeBrownianPath((SAMPLES,), KEY, area),
        [(0, 1e-9), (1.0, 1 + 1e-10), (1 + 1e-10, 1 + 2e-10)],
    )
    samples = [x for interval in intervals for x in moments(path.evaluate(*interval, use_levy=True))]
    assert_law(samples, exact_covariance(intervals, AREAS.index(area) + 1))


def test_pytrees_and_complex_noise():
    shape = {"a": jax.ShapeDtypeStruct((SAMPLES,), np.complex128), "b": [jax.ShapeDtypeStruct((SAMPLES,), np.float32)]}
    found = ode.VirtualBrownianTree(0, 3, 0.1, shape, KEY, ode.SpaceTimeLevyArea).evaluate(1, 3, use_levy=True)
    assert jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), found.H) == shape
    assert_law([found.W["a"].real, found.W["a"].imag, found.W["b"][0]], np.diag([1.0, 1, 2]))


def test_the_generator_against_jax_and_scipy():
    key, counter = np.uint32([7, 2**31 + 5]), np.uint32([[1, 2**32 - 1], [3, 0]])
    np.testing.assert_array_equal(random.derive(tuple(key), tuple(counter)), threefry_2x32(key, counter))
    u = np.concatenate([np.linspace(-0.999, 0.999, 1000), 1 - 2.0 ** -np.arange(1, 25)]).astype(np.float32)
    np.testing.assert_allclose(random.quantile(u), np.sqrt(2) * special.erfinv(u.astype(float)), rtol=5e-7)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"t1": 0}, "finite `t0 < t1`"),
        ({"t1": np.inf}, "finite `t0 < t1`"),
        ({"tol": 0}, "positive `tol`"),
        ({"shape": 3}, "`shape` must be a tuple"),
        ({"shape": jax.ShapeDtypeStruct((), int)}, "floating-point"),
        ({"key": 0}, "`key` must be one key"),
        ({"key": jax.random.split(KEY, 3)}, "jax.vmap"),
        ({"levy_area": "space-time"}, "`levy_area` must be one of"),
    ],
)
def test_bad_arguments(changes, text):
    with pytest.raises(ValueError, match=text):
        ode.VirtualBrownianTree(**{"t0": 0, "t1": 1, "tol": 0.1, "shape": (), "key": KEY} | changes)


def test_queries_that_have_no_answer():
    tree = ode.VirtualBrownianTree(0, 0.3, 0.1, (), KEY)
    assert tree.evaluate(0.1 * 3) == tree.evaluate(0.3)
    assert np.isnan(jax.jit(lambda t: tree.evaluate(t))(0.31))
    with pytest.raises(ValueError, match="defined only from"):
        tree.evaluate(0.1, 0.31)
    with pytest.raises(ValueError, match="no derivative"):
        tree.derivative(0.1)
