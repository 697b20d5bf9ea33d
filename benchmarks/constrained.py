"""Implicit equations and DAEs of index 3, as they are written down, with their solutions at `t1`.

Andrews' squeezer and the NAND gate, with their coefficients and references, are from Mazzia and Magherini, Test Set
for IVP Solvers, release 2.4 (2008).
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy.special
from jax import Array

import odesolve


class Problem(NamedTuple):
    name: str
    term: odesolve.AbstractTerm
    y0: np.ndarray
    args: np.ndarray
    t1: float
    reference: np.ndarray
    scored: Any  # The components that count towards the digits.


def correct_digits(problem: Problem, y: Any) -> float:
    """Of the worst component, against 1 where that is the larger."""
    errors = abs(np.asarray(y) - problem.reference) / np.maximum(abs(problem.reference), 1)
    return float(-np.log10(errors[problem.scored].max() + 1e-17))


def pendulum(t: Array, y: Array, args: Array) -> Array:
    """Position, velocity, and the rod's tension over its length."""
    (x, z, u, w, tension), (gravity, length) = y, args
    return jnp.stack([u, w, -tension * x, -tension * z - gravity, x**2 + z**2 - length**2])


def pendulum_at(t: Any, gravity: float = 9.81, length: float = 1.0, angle: float = np.pi / 2) -> np.ndarray:
    """Released at rest from this angle to the vertical. Jacobi's functions give the motion."""
    k, frequency = np.sin(angle / 2), np.sqrt(gravity / length)
    sn, cn, *_ = scipy.special.ellipj(scipy.special.ellipk(k**2) - frequency * np.asarray(t), k**2)
    theta, spin = 2 * np.arcsin(k * sn), -2 * k * frequency * cn
    x, z = length * np.sin(theta), -length * np.cos(theta)
    return np.stack([x, z, -z * spin, x * spin, spin**2 + frequency**2 * np.cos(theta)], -1)


PENDULUM = Problem(
    "The pendulum",
    odesolve.ODETerm(pendulum, mass_matrix=[1, 1, 1, 1, 0]),
    np.array([1.0, 0, 0, 0, 0]),
    np.array([9.81, 1.0]),
    10.0,
    pendulum_at(10.0),
    np.s_[:4],
)

SQUEEZER = {
    **dict(m1=0.04325, m2=0.00365, m3=0.02373, m4=0.00706, m5=0.0705, m6=0.00706, m7=0.05498),
    **dict(i1=2.194e-6, i2=4.41e-7, i3=5.255e-6, i4=5.667e-7, i5=1.169e-5, i6=5.667e-7, i7=1.912e-5),
    **dict(xa=-0.06934, ya=-0.00227, xb=-0.03635, yb=0.03273, xc=0.014, yc=0.072, d=0.028, da=0.0115),
    **dict(e=0.02, ea=0.01421, rr=0.007, ra=0.00092, ss=0.035, sa=0.01874, sb=0.01043, sc=0.018, sd=0.02),
    **dict(ta=0.02308, tb=0.00916, u=0.04, ua=0.01228, ub=0.00449, zf=0.02, zt=0.04, fa=0.01421),
}
_S = SimpleNamespace(**SQUEEZER)


def _loops(q: Array) -> Array:
    """The crank's end must meet each of the three linkages."""
    (beta, theta, gamma, phi, delta, omega, epsilon), sin, cos = q, jnp.sin, jnp.cos
    x, y = _S.rr * cos(beta) - _S.d * cos(beta + theta), _S.rr * sin(beta) - _S.d * sin(beta + theta)
    return jnp.stack([
        x - _S.ss * sin(gamma) - _S.xb,
        y + _S.ss * cos(gamma) - _S.yb,
        x - _S.e * sin(phi + delta) - _S.zt * cos(delta) - _S.xa,
        y + _S.e * cos(phi + delta) - _S.zt * sin(delta) - _S.ya,
        x - _S.zf * cos(omega + epsilon) - _S.u * sin(epsilon) - _S.xa,
        y - _S.zf * sin(omega + epsilon) + _S.u * cos(epsilon) - _S.ya,
    ])  # fmt: skip


def _inertia(t: Array, y: Array, args: Array) -> Array:
    def pair(own: float, coupling: Array, outer: float) -> Array:
        return jnp.array([[own, own + coupling], [own + coupling, own + 2 * coupling + outer]])

    s, near, far = _S, _S.e - _S.ea, _S.zf - _S.fa
    crank = pair(s.m2 * s.da**2 + s.i2, -s.m2 * s.da * s.rr * jnp.cos(y[1]), s.m1 * s.ra**2 + s.m2 * s.rr**2 + s.i1)
    first = s.m4 * s.zt**2 + s.m5 * (s.ta**2 + s.tb**2) + s.i5
    second = s.m6 * s.u**2 + s.m7 * (s.ua**2 + s.ub**2) + s.i7
    return jax.scipy.linalg.block_diag(
        np.eye(7),
        crank[::-1, ::-1],
        s.m3 * (s.sa**2 + s.sb**2) + s.i3,
        pair(s.m4 * near**2 + s.i4, s.m4 * s.zt * near * jnp.sin(y[3]), first),
        pair(s.m6 * far**2 + s.i6, -s.m6 * s.u * far * jnp.sin(y[5]), second),
        np.zeros((6, 6)),
    )


def _squeezer(t: Array, y: Array, args: Array) -> Array:
    """Seven angles, their rates, and six forces in the joints. The `args` are the drive's and the spring's."""
    (q, v, reactions), (torque, stiffness, rest), s = jnp.split(y, [7, 14]), args, _S

    def spring_energy(gamma: Array) -> Array:
        x, y = s.sd * jnp.cos(gamma) + s.sc * jnp.sin(gamma), s.sd * jnp.sin(gamma) - s.sc * jnp.cos(gamma)
        return stiffness / 2 * (jnp.sqrt((x + s.xb - s.xc) ** 2 + (y + s.yb - s.yc) ** 2) - rest) ** 2

    crank = s.m2 * s.da * s.rr * jnp.sin(q[1])
    first, second = s.m4 * s.zt * (s.e - s.ea) * jnp.cos(q[3]), -s.m6 * s.u * (s.zf - s.fa) * jnp.cos(q[5])
    forces = jnp.stack([
        torque - crank * v[1] * (v[1] + 2 * v[0]),
        crank * v[0] ** 2,
        -jax.grad(spring_energy)(q[2]),
        first * v[4] ** 2,
        -first * v[3] * (v[3] + 2 * v[4]),
        second * v[6] ** 2,
        -second * v[5] * (v[5] + 2 * v[6]),
    ])  # fmt: skip
    gaps, pull = jax.vjp(_loops, q)
    return jnp.concatenate([v, forces - pull(reactions)[0], gaps])


ANDREWS = Problem(
    "Andrews' squeezer",
    odesolve.ODETerm(_squeezer, mass_matrix=_inertia),
    np.r_[
        -0.06171389001427645, 0, 0.4552798191630704, 0.2226683901658859, 0.4873649795438426, -0.2226683901658859,
        1.2305474445498212, np.zeros(13),
    ],
    np.array([0.033, 4530.0, 0.07785]),
    0.03,
    np.array([
        15.81077119629904, -15.75637105984298, 0.04082224013073101, -0.5347301163226948, 0.5244099658805304,
        0.5347301163226948, 1.048080741042263, 1139.920302151208, -1424.379294994111, 11.03291221937134,
        19.29337464421385, 0.5735699284790808, -19.29337464421385, 0.3231791658026955, 199.175333373191,
        -29.75531228015052, 23.06654119098399, 31.45271365475927, 22.64249232082739, 11.61740700019673,
    ]),
    np.s_[:7],
)  # fmt: skip

# The nodes of the NAND gate are its 14 potentials, then the ground, the supply, the bulk and the two inputs.
GROUND, SUPPLY, BULK, FIRST_INPUT, SECOND_INPUT = range(14, 19)
# Each transistor's inner source, drain, source bulk and drain bulk, and its outer source, drain and gate.
TRANSISTORS = np.array(
    [[0, 1, 2, 3, 4, SUPPLY, 4], [5, 6, 7, 8, 9, 4, FIRST_INPUT], [10, 11, 12, 13, GROUND, 9, SECOND_INPUT]]
)
# Their thresholds, body effects, surface potentials, and gains in each direction.
CHANNELS = np.array([[-2.43, 0.2, 1.28, 5.35e-4, 5.35e-4], *[[0.2, 0.035, 1.01, 1.748e-3, 1.748e-4]] * 2])
LOADED = np.array([4, 9])


def _pulse(t: Array, delay: np.ndarray) -> tuple[Array, Array]:
    """It rests for `delay`, rises by 5 V in 5 ns, stays as long as it rested, and falls. Also its rate."""
    phase, edges = t % (2 * delay + 10), [delay, delay + 5, 2 * delay + 5]
    rate = jnp.where(phase > edges[2], -1.0, jnp.where((phase > edges[0]) & (phase <= edges[1]), 1.0, 0.0))
    return jnp.clip(jnp.minimum(phase - delay, 2 * delay + 10 - phase), 0, 5), rate


def _channel(source: Array, drain: Array, gate: Array, source_bias: Array, drain_bias: Array) -> Array:
    """The current from drain to source, after Shichman and Hodges."""
    threshold, body, surface, *gains = CHANNELS.T

    def forward(gain: Any, across: Array, control: Array, bias: Array) -> Array:
        excess = jnp.maximum(control - threshold - body * (jnp.sqrt(surface - bias) - np.sqrt(surface)), 0)
        open_part = jnp.minimum(across, excess)
        return gain * open_part * (2 * excess - open_part) * (1 + 0.02 * across)

    across = drain - source
    return jnp.where(
        across > 0,
        forward(gains[0], across, gate - source, source_bias),
        -forward(gains[1], -across, gate - drain, drain_bias),
    )


def _nand(t: Array, y: Array, yp: Array, args: Array) -> Array:
    """Kirchhoff's law at each node. The `args` are the capacitances of a gate, a junction and a load."""
    (of_gate, of_junction, of_load), (inputs, input_rates) = args, _pulse(t, np.array([5.0, 15.0]))
    v, rate = jnp.concatenate([y, np.array([0, 5, -2.5]), inputs]), jnp.concatenate([yp, np.zeros(3), input_rates])
    inner, bulk, outer, gate = TRANSISTORS[:, :2], TRANSISTORS[:, 2:4], TRANSISTORS[:, 4:6], TRANSISTORS[:, 6:]
    bias, is_reversed = v[bulk] - v[outer], v[bulk] <= v[outer]
    reverse = jnp.minimum(bias, 0)
    junction = of_junction * jnp.where(is_reversed, 1 / jnp.sqrt(1 - reverse / 0.87), 1 + bias / 1.74)
    branches = [  # The nodes that each leaves and enters, and its current.
        (inner[:, 1], inner[:, 0], _channel(*v[inner].T, v[gate[:, 0]], *bias.T)),
        (inner, outer, (v[inner] - v[outer]) / 4),
        (inner, gate + 0 * inner, of_gate * (rate[inner] - rate[gate])),
        (bulk, BULK + 0 * bulk, (v[bulk] + 2.5) / 10),
        (bulk, outer, junction * (rate[bulk] - rate[outer]) + 1e-14 * jnp.expm1(reverse / 25.85)),
        (LOADED, GROUND + 0 * LOADED, of_load * rate[LOADED]),
    ]
    leaves, enters, currents = ([x.ravel() for x in part] for part in zip(*branches, strict=True))
    incidence = np.eye(19)[:, np.concatenate(leaves)] - np.eye(19)[:, np.concatenate(enters)]
    return incidence[:14] @ jnp.concatenate(currents)


NAND = Problem(
    "The NAND gate",
    odesolve.ResidualTerm(_nand),
    np.array([5, 5, -2.5, -2.5, 5, 3.62385, 5, -2.5, -2.5, 3.62385, 0, 3.62385, -2.5, -2.5]),
    np.array([6e-5, 2.4e-5, 5e-5]),
    80.0,
    np.array([
        4.971088699385777, 4.999752103929311, -2.499998781491227, -2.499999999999975, 4.970837023296724,
        -0.2091214032073855, 4.970593243278363, -2.500077409198803, -2.499998781491227, -0.20902895838781,
        -2.399999999966269e-4, -0.2091214032073855, -2.499999999999991, -2.500077409198803,
    ]),
    np.s_[:],
)  # fmt: skip
