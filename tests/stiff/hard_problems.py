"""More problems from the Test Set for IVP Solvers, each hard in its own way."""

import jax.numpy as jnp
import numpy as np

from benchmarks.published import TEST_SET, Problem


def oregonator(t, y, args):
    a, b, c = y
    return jnp.stack([77.27 * (b + a * (1 - 8.375e-6 * a - b)), (c - (1 + a) * b) / 77.27, 0.161 * (a - c)])


OREGO = Problem(
    "orego",
    oregonator,
    np.array([1.0, 2, 3]),
    0.0,
    360.0,
    None,
    np.array([1.000814870318523, 1228.178521549917, 132.0554942846706]),
    True,
    TEST_SET,
)


def pyrolysis(t, y, args):
    """E5, whose rates lie 19 orders of magnitude apart."""
    first, second, third, fourth = 7.89e-10 * y[0], 1.1e7 * y[0] * y[2], 1.13e9 * y[1] * y[2], 1.13e3 * y[3]
    return jnp.stack([-first - second, first - third, (first - third) - (second - fourth), second - fourth])


# Its reference comes from SciPy, in the test.
E5 = Problem("e5", pyrolysis, np.array([1.76e-3, 0, 0, 0]), 0.0, 1e9, None, np.zeros(4), True, TEST_SET, 1e-18)


def amplifier(t, u, args):
    first, second = (1e-6 * jnp.expm1(x / 0.026) for x in (u[1] - u[2], u[4] - u[5]))

    def transistor(base, emitter, collector, current):
        return [
            (2 * base - 6) / 9000 + 0.01 * current,
            emitter / 9000 - current,
            (collector - 6) / 9000 + 0.99 * current,
        ]

    source = (u[0] - 0.1 * jnp.sin(200 * np.pi * t)) / 1000
    return jnp.stack([source, *transistor(*u[1:4], first), *transistor(*u[4:7], second), u[7] / 9000])


def _capacitors():
    mass = np.diag([0, 0, -2e-6, 0, 0, -4e-6, 0, 0])
    for i, capacitance in ((0, 1e-6), (3, 3e-6), (6, 5e-6)):
        mass[i : i + 2, i : i + 2] = capacitance * np.array([[-1, 1], [1, -1]])
    return mass


TRANSAMP = Problem(
    "transamp",
    amplifier,
    np.array([0.0, 3, 3, 6, 3, 3, 6, 0]),
    0.0,
    0.2,
    None,
    np.array([
        -0.5562145012262709e-2, 3.006522471903042, 2.849958788608128, 2.926422536206241,
        2.704617865010554, 2.761837778393145, 4.770927631616772, 1.236995868091548,
    ]),
    True,
    TEST_SET,
    mass_matrix=_capacitors(),
)  # fmt: skip

_DEPTH = np.arange(1, 201) / 200


def antibodies(t, y, args):
    """MEDAKZO, with 400 states. The supply stops at t = 5."""
    u, v = y[0::2], y[1::2]
    padded = jnp.concatenate([jnp.where(t <= 5, 2.0, 0.0)[None], u, u[-1:]])
    drift = 2 * (_DEPTH - 1) ** 3 / 16 * 100 * (padded[2:] - padded[:-2])
    diffusion = (_DEPTH - 1) ** 4 / 16 * 200**2 * (padded[2:] - 2 * u + padded[:-2])
    return jnp.stack([drift + diffusion - 100 * u * v, -100 * u * v], axis=1).ravel()


# Its reference comes from SciPy, in the test.
MEDAKZO = Problem(
    "medakzo",
    antibodies,
    np.tile([0.0, 1], 200),
    0.0,
    20.0,
    None,
    np.zeros(400),
    True,
    TEST_SET,
    discontinuities=(5.0,),
)
