"""Each rule for a function of arrays against NumPy or SciPy, with every parameter, by position and by keyword."""

import ast
import inspect
import itertools

import numpy as np
import pytest

from odesolve._numpy.composites import COMPOSITES
from odesolve._numpy.constructors import CONSTRUCTORS
from odesolve._numpy.functions import MODELLED
from odesolve._numpy.libraries import linalg
from odesolve._numpy.signatures import SIGNATURES
from tests.recorder.harness import MODULES, are_close, batches, calls_in, check, check_refused, lines

RANDOM = np.random.default_rng(0)
ROUND = [0, -0.0, 0.5, -0.5, 1, -1, 1.5, -1.5, 2, 2.5, -2.5, 3]


def reals(*shape):
    """Ordinary numbers; round ones, with ties; those with NaN or infinity among them; extreme ones; and zeros."""
    ordinary, tied = RANDOM.normal(size=(4, *shape)), RANDOM.choice(ROUND, (12, *shape))
    for row, odd in zip(tied.reshape(12, -1)[4:], [np.nan, np.inf, -np.inf] * 3, strict=False):
        row[RANDOM.integers(row.size, size=2)] = odd, RANDOM.choice([odd, -odd])
    scaled = [scale * x for scale, x in zip((1e9, 1e-300, 1e300), ordinary[1:], strict=True)]
    return np.array([ordinary[0], *tied, *scaled, np.zeros(shape), np.full(shape, np.nan)])


def finite(*shape):
    return np.concatenate([RANDOM.normal(size=(6, *shape)), RANDOM.choice(ROUND, (12, *shape))])


def integers(*shape):
    return RANDOM.integers(-3, 4, (18, *shape))


SHAPES = {"s": (), "r": (), "a": (4,), "b": (4,), "c": (3,), "m": (3, 4), "n": (3, 4), "h": (2, 3, 4), "e": (0,)}
SHAPES |= {"o": (4,), "o3": (3,), "om": (3, 4), "oq": (3, 3)}
POINTS = {"t": finite()}
POINTS |= {name: reals(*shape) if all(shape) else np.zeros((18, 0)) for name, shape in SHAPES.items()}
POINTS |= {
    "i": integers(4),
    "j": integers(3, 4),
    "k": np.r_[1, integers()[1:]],
    "oi": integers(4),
    "u": integers(4).astype(np.uint8),
}
POINTS |= {"p": integers(4) > 0, "pm": integers(3, 4) > 0, "op": integers(4) > 0, "f": finite(4).astype(np.float32)}
POINTS |= {"z": finite(4) + 1j * finite(4), "w": finite(3, 4) + 1j * finite(3, 4), "v": finite(4), "g": finite(3, 4)}
# A matrix that is far from singular, and knots that rise.
POINTS |= {"q": finite(3, 3) + 9 * np.eye(3), "x": np.cumsum(abs(finite(4)) + 0.5, 1) - 3}

GROUPS = {
    "reductions": """
        np.sum(m, 0, float, o, False) ; np.sum(h, (0, -1), keepdims=True) ; np.sum(p)
        np.sum(u) ; np.sum(e) ; np.sum(s)
        np.sum([s, 1, r]) ; np.sum(z) ; np.sum(f, dtype=float) ; np.sum(v, dtype=int) ; np.sum(j, 0, out=o)
        np.sum(m, ()) ; np.sum(i, dtype=bool)
        np.prod(m, -2, float, o, False) ; np.prod(e) ; np.prod(i) ; np.prod(z) ; np.prod(p)
        np.mean(m, 0, float, o, False) ; np.mean(p) ; np.mean(i) ; np.mean(f) ; np.mean(e) ; np.mean(w, -1)
        np.nansum(m, 0, float, o, False) ; np.nansum(p) ; np.nanmean(m, 0, float, o, False) ; np.nanmean(i)
        np.std(m, 0, float, o, 1, False) ; np.std(z) ; np.std(i) ; np.var(m, 0, float, o, 1, False) ; np.var(p)
        np.var(s, ddof=1) ; np.var(v, ddof=5) ; np.var(w, -1, keepdims=True)
        np.cumsum(m, -1, float, om) ; np.cumsum(pm) ; np.cumsum(s) ; np.cumsum(e) ; np.cumsum(z)
        np.cumprod(g, 0, float, om) ; np.cumprod(i) ; np.cumprod(a)
        np.cumulative_sum(m, axis=-1, dtype=float, out=om) ; np.cumulative_sum(p, include_initial=True)
        np.count_nonzero(m, 0, keepdims=True) ; np.count_nonzero(p) ; np.count_nonzero(z)
        np.trapezoid(m, b, 1.0, -1) ; np.trapezoid(m, dx=s, axis=0) ; np.trapezoid(g, n) ; np.trapezoid(i, [0, 1, 3, 4])
        np.trace(h, 1, -1, 1) ; np.trace(pm) ; np.prod(u) ; np.nansum(u) ; np.mean(u) ; np.var(u) ; np.trace(j, -1)
    """,
    "extremes": """
        np.max(m, 0, o, False) ; np.max(h, (0, -1), keepdims=True) ; np.max(p) ; np.max([s, 0]) ; np.max(s)
        np.min(m, 0, o, False) ; np.min(u) ; np.amax(m, 0, o, False) ; np.amin(m, 0, o, False) ; np.max(z)
        np.nanmax(m, 0, o, False) ; np.nanmax(i) ; np.nanmin(m, 0, o, False) ; np.ptp(m, 0, o, False) ; np.ptp(i)
        np.argmax(m, 0, oi, keepdims=False) ; np.argmax(m) ; np.argmax(p) ; np.argmin(m, 0, oi, keepdims=False)
        np.argmin(m, -1, keepdims=True) ; np.argmin(abs(np.array([2, 0, 1, 1, -1]) - v[0])) ; np.argmin(s)
        np.argmin((np.array([0.0, 1, 2]) - v[0]) ** 2)
        np.all(m, 0, op, False) ; np.all(e) ; np.any(m, 0, op, False) ; np.any(pm, -1, keepdims=True)
        np.median(m, 0, o, keepdims=False) ; np.median(a) ; np.median(c) ; np.median(j, (0, 1), keepdims=True)
        np.sort(m, 0) ; np.sort(m, None) ; np.sort(p) ; np.sort(z) ; np.sort(e) ; np.argsort(g + np.arange(4) / 99, -1)
        np.argsort(v + np.arange(4) / 99, None)
        np.searchsorted(x, m, "left") ; np.searchsorted([-1, 0, 0, 1.5], a, "right") ; np.searchsorted([0, 1, 2], s)
        np.searchsorted(x, 1) ; np.searchsorted(np.sort(a), b) ; np.searchsorted(e, s) ; np.searchsorted([0.1, 0.5], f)
        np.digitize(m, [-1, 0, 0, 1.5], True) ; np.digitize(a, [2, 1, 0]) ; np.digitize(s, [2, 1, 0], True)
        np.digitize(i, [1, 1]) ; np.digitize(a, [])
    """,
    "elements": """
        np.round(m, 0, om) ; np.round(a, 1) ; np.round(10 * a, -1) ; np.round(i) ; np.round(z, 1)
        np.around(m / 10, 1, om) ; np.round(f, 2)
        np.isclose(a, b, 0.5, 0.1, True) ; np.isclose(a, a) ; np.isclose(i, 1) ; np.isclose(z, 1, atol=1.2)
        np.isclose(i, j, 0.5) ; np.allclose(a, a, 0.5, 0.1, True) ; np.allclose(e, e) ; np.allclose(a, 0)
        np.real(z) ; np.real(a) ; np.real(i) ; np.imag(z) ; np.imag(i) ; np.angle(z, True) ; np.angle(a) ; np.angle(i)
        np.sinc([s, 0]) ; np.sinc(i) ; np.sinc(z) ; np.i0(a) ; np.i0(i) ; np.nan_to_num(m, nan=1, posinf=2.5, neginf=-3)
        np.nan_to_num(a) ; np.nan_to_num(i) ; np.nan_to_num(z) ; np.nan_to_num(a, nan=np.inf, posinf=1.0)
        np.where(a > 0, m, s) ; np.where(a, 1, 0) ; np.where(p, f, 0.1) ; np.where(p, i, f) ; np.where(p, True, 0.5)
        np.where([True, False] * 2, z, 1) ; np.where(s > 0, 1, -1.0) ; np.where(p, u, i)
        np.where(z, 1, 0) ; np.where(p, f, float(s))
        np.nonzero(np.arange(3) < s)[0].sum() ; np.flatnonzero(np.arange(3) < s).sum()
        np.argwhere(np.arange(3) < s).sum()
        np.select([a > 1, a > 0], [m, s], r) ; np.select([p, ~p], [1, 2]) ; np.select([s > 0], [1], 0.5)
        np.select([p], [f], 0.1) ; np.select([p, i > 1], [i, f]) ; np.select([p, i > 1], [0.1, f])
        np.clip(m, s, b, om) ; np.clip(o, 0, 1, o) ; np.clip(a, min=0) ; np.clip(a, max=s) ; np.clip(a, None, 1)
        np.clip(a, 1, -1) ; np.clip(i, -0.5, 1) ; np.clip(i, 0, None) ; np.clip(0.5, s, r) ; np.clip(f, 0, 0.1)
        np.clip(a, None, None) ; np.clip([s, 2], 0, [1, 3]) ; np.clip(0.5, f, 1)
        np.polyval(c, g) ; np.polyval([1, 0, 2], s) ; np.polyval(i, k) ; np.polyval(z, 2) ; np.polyval(e, v)
        np.polyval([1, 2], f) ; np.polyval(g, v) ; np.poly1d([1, -2, 0.5])(a) ; np.polyval(v, [1, 2])
    """,
    "shapes": """
        np.reshape(m, (2, -1), "C") ; np.reshape(m, 12, "F") ; np.reshape(s, 1) ; np.ravel(m, "F") ; np.ravel(m.T, "C")
        np.ravel(s) ; np.transpose(h, (1, -1, 0)) ; np.transpose([a, b]) ; np.swapaxes(h, 0, -1) ; np.squeeze(m[:1])
        np.moveaxis(h, [0, 1], [-1, 0]) ; np.squeeze(h[:1, :1], -2) ; np.expand_dims(m, (0, -1)) ; np.expand_dims(s, 0)
        np.atleast_1d(s) ; np.atleast_1d(a) ; np.atleast_2d(a) ; np.broadcast_to(a, (2, 4)) ; np.broadcast_to(s, 3)
        np.flip(h, (0, -1)) ; np.flip(m) ; np.fliplr(m) ; np.flipud(m) ; np.roll(m, -5, -1) ; np.roll(m, 1)
        np.roll(m, (1, 2), (0, 1)) ; np.roll(m, (1, 2), 1) ; np.roll(e, 1) ; np.roll(a, [1, 2])
        np.tile(m, (2, 1, 2)) ; np.tile(s, 2) ; np.tile(a, 0) ; np.repeat(m, [1, 0, 2], -2) ; np.repeat(m, 2)
        np.repeat(s, 3) ; np.repeat(a, [2]) ; np.tril(m, -1) ; np.triu(h, 1) ; np.diag(a, -1) ; np.diag(m, 1)
        np.diag(p) ; np.diagonal(h, 1, -1, 1) ; np.diagonal(m, 9) ; np.full((2, 4), a, np.float32) ; np.full(2, s)
        np.full(2, v[0], int) ; np.full((), k) ; np.meshgrid(a, i, indexing="ij") ; np.meshgrid(a, c, b, indexing="xy")
        np.split(m, 2, -1) ; np.split(a, [1, 3]) ; np.array_split(m, 3, 1) ; np.hsplit(m, [1])
        np.vsplit(m, 3) ; np.hsplit(a, 2)
    """,
    "joins": """
        np.concatenate([m[:1], n[1:]], 0, om) ; np.concatenate((a, [1], e, i)) ; np.concatenate([m, a], None)
        np.concatenate(m) ; np.concatenate([f, i]) ; np.concatenate([p, z]) ; np.concatenate([u, p]) ; np.stack([s, 1])
        np.stack([c, c, -c, c], -1, om) ; np.stack(m, 1) ; np.hstack([s, a, 1]) ; np.hstack((m, j)) ; np.vstack([a, m])
        np.vstack([s, 1]) ; np.column_stack([c, m]) ; np.append(m, [a], 0) ; np.append(m, 1) ; np.append(i, 0.5)
        np.append(f, 0.1) ; np.append([], s) ; np.block([[m, c[:, None]], [a, 1]]) ; np.block([s, a]) ; np.block([[s]])
        np.block([m, n]) ; np.block([[h], [h]]) ; np.block([h, h]) ; np.block([a])
        np.delete(m, [0, -1], 1) ; np.delete(m, 5) ; np.delete(a, [True, False, False, True]) ; np.delete(a, [1, 1])
        np.insert(m, 1, c, 1) ; np.insert(m, [1], c[:, None], -1) ; np.insert(a, [3, 0, 0], c) ; np.insert(a, -1, b)
        np.insert(i, 0, v[0]) ; np.insert(m, 12, 0) ; np.insert(a, [0, 4], 0) ; np.insert(a, [-1, 1], [s, r])
        np.insert(m, 1, n[:2], 0) ; np.insert(m, [0, 3], s, 0)
        np.pad(m, ((1, 0), (0, 2)), "constant", constant_values=((s, 1), (2, r))) ; np.pad(a, 1) ; np.pad(m, 1, "edge")
        np.pad(a, (5, 9), "reflect") ; np.pad(a, (9, 5), "symmetric") ; np.pad(m, (5, 1), "wrap") ; np.pad(p, 1)
        np.pad(i, 1, constant_values=1.5) ; np.pad(a, [[1, 2]], constant_values=(0, s)) ; np.pad(a[:1], 2, "reflect")
        np.pad([1.0, 2.0], 1, constant_values=s) ; np.pad(e, 1)
        np.take(m, [0, -1, 1], 1, oq, "raise") ; np.take(m, 3 * i, mode="wrap") ; np.take(m, j, -1, mode="clip")
        np.take([1.0, 2, 3, 4], k) ; np.take(m, 1, 0) ; np.take(c, k + 1) ; np.take(s, 0) ; np.take(m, u, mode="wrap")
    """,
    "differences": """
        np.diff(m, 2, -1, s, c[:, None]) ; np.diff(p) ; np.diff(u) ; np.diff(a, 0) ; np.diff(a, 5) ; np.diff(m, axis=0)
        np.diff(i, prepend=0.5) ; np.diff(p, prepend=0) ; np.diff(f, append=0.1) ; np.diff(a, 0, prepend=1)
        np.ediff1d(m, s, [1, 2]) ; np.ediff1d(i, 1) ; np.ediff1d(e) ; np.ediff1d(f, 0.1)
        np.gradient(a) ; np.gradient(m, s) ; np.gradient(g, 0.5, x) ; np.gradient(g, x, axis=-1, edge_order=2)
        np.gradient(g, 2, edge_order=2) ; np.gradient(h, 1, 2, axis=(2, 0))
        np.gradient(i, [0, 1, 3, 4]) ; np.gradient(u)
        np.gradient(f, 0.1) ; np.gradient(z, x) ; np.gradient(a[:2]) ; np.gradient(a, [0, 1, 2, 3]) ; np.gradient(f, x)
        np.gradient(a, x) ; np.gradient([s, r, 1], edge_order=2)
        np.average(m, -1, b, keepdims=True) ; np.average(m, weights=n) ; np.average(i) ; np.average(m, 0, [1, 2, 3])
        np.average(i, weights=p) ; np.average(f, weights=[1, 2, 3, 4])
        np.average(h, (0, 1)) ; np.average(f, weights=f)
        np.average(g, (0, 1), g * g) ; np.average(v, weights=u) ; np.average(v, weights=f)
        np.bincount([0, 3, 3, 1], a, 6) ; np.bincount([1, 1, 0, 0], i) ; np.bincount([True, False, True], c)
        np.linspace(s, r, 4, False, axis=0) ; np.linspace(0, v, 3, axis=-1)
        np.linspace(k, 5, 1) ; np.linspace(0, s, 0)
        np.linspace(z, 1, 3) ; np.linspace(f, 1, 3) ; np.linspace(0, s, 3) ; np.linspace(v[0], v[0], 7) == v[0]
        np.floor(np.linspace(0, 10 * k, 11)) ; np.logspace(v[0], v[1], 3, False, 2.0, axis=0) ; np.logspace(0, k, 4)
        np.interp(m, x, v, s, r) ; np.interp(g, x, v, period=2.75)
        np.interp(s, [0, 1, 2], [1, 5, 2]) ; np.interp(v, [1], [2])
        np.interp(a, [0, 1, 1, 2], [0, 1, 5, 6]) ; np.interp(i, [0, 1, 2], v[:3])
        np.interp(0.5, x, z) ; np.interp(v, x, g[0])
        np.interp(a, [0, 0, 1, 2], [1, 2, 3, 4])
        np.interp(f, x, i, right=0)
        np.interp(t, [-1, 0, 0, 2], [3, 1, 5, 6]) ; np.interp(t, [0, 1], [1, 2], 7)
        np.interp(f, f[:1], f[:1]) ; np.interp(v, [3, 1, 2], [1, 2, 4], None, None, 5)
    """,
    "products": """
        np.dot(m, a, o3) ; np.dot(s, m) ; np.dot(h, n.T) ; np.dot(p, p) ; np.dot(i, f) ; np.dot(z, z) ; np.dot(e, e)
        np.dot([1, 2, 3], m) ; np.dot(u, u) ; np.dot(f, 0.1) ; np.outer(c, a, om) ; np.outer(m, p) ; np.outer(s, [1, 2])
        np.inner(m, h) ; np.inner(s, a) ; np.inner(z, z) ; np.vdot(w, g) ; np.vdot(p, p) ; np.kron(m, i) ; np.kron(s, a)
        np.tensordot(h, m, 2) ; np.tensordot(h, m, ([-1], [1])) ; np.tensordot(a, i, 0) ; np.tensordot(m, n, (0, 0))
        np.cross(g, g.T[::-1], 0, -1, 0) ; np.cross(g, g[::-1], axis=0)
        np.cross(c, [0, 0, 1], -1, -1, -1, 0) ; np.cross(j[:, 0], c)
        np.einsum("ij,j", m, a, optimize=True) ; np.einsum("ii->i", q) ; np.einsum("...j,kj->k...", h, j)
        np.einsum("ji", m) ; np.einsum("i,i", p, p) ; np.einsum("i->", u)
        np.einsum("i,i,", z, f, 2) ; np.einsum("i->", p)
        np.convolve(a, c, "full") ; np.convolve(c[:2], a, "same") ; np.convolve(z, [1, -2], "valid") ; np.convolve(i, i)
        np.convolve(p, p) ; np.correlate(z, w[0, :3], "full")
        np.correlate(z[:2], w[0], "same") ; np.correlate(c, a, "valid")
        np.correlate(i, [1, 2]) ; np.correlate(c, a, "same")
    """,
    "linear algebra": """
        np.linalg.solve(q, g) ; np.linalg.solve(q, [1, 2, 3]) ; np.linalg.solve([q, q.T], g[:, 0]) ; np.linalg.inv(q)
        np.linalg.solve([[2, 1], [1, 3]], z[:2]) ; np.linalg.inv([[v[0]]]) ; np.linalg.det(q) ; np.linalg.det(j[:, :3])
        np.linalg.det(g.T @ g + np.eye(4)) ; np.linalg.det(w[:2, :2]) ; np.linalg.pinv(g + 9 * np.eye(3, 4))
        np.linalg.pinv([[v[0], 0], [0, 0]]) ; np.linalg.cholesky(np.tril(q)) ; np.linalg.cholesky(q)
        np.linalg.cholesky([[v[0] + 1, 0], [0, 1]]) ; np.linalg.matrix_power(q, -2)
        np.linalg.matrix_power(j[:, :3], 5)
        np.linalg.matrix_power(q, 0) ; np.linalg.matrix_power(q, 1) ; np.linalg.multi_dot([c, q, g])
        np.linalg.norm(m, 1, -1, True) ; np.linalg.norm(h) ; np.linalg.norm(z) ; np.linalg.norm(i) ; np.linalg.norm(p)
        np.linalg.norm(a, np.inf) ; np.linalg.norm(a, -np.inf) ; np.linalg.norm(a, 0) ; np.linalg.norm(a, 3)
        np.linalg.norm(m, "fro") ; np.linalg.norm(g, 2) ; np.linalg.norm(g, "nuc") ; np.linalg.norm(m, 2, 0)
        np.linalg.norm(h, 1, (-1, 0)) ; np.linalg.norm([s, r]) ; np.linalg.norm(s)
        np.linalg.norm(e) ; np.linalg.norm(u)
    """,
    "transforms": """
        np.fft.fft(w, 5, 0, "ortho") ; np.fft.fft(i) ; np.fft.fft(f) ; np.fft.ifft(w, 3, -1, "forward") ; np.fft.ifft(v)
        np.fft.rfft(g, 5, 0, "backward") ; np.fft.rfft(p) ; np.fft.irfft(w, 5, 0, "ortho") ; np.fft.irfft(z)
        np.fft.fft2(w, (2, 5), (1, 0), "ortho") ; np.fft.ifft2(w, (2, 5), (1, 0), "ortho") ; np.fft.fft2(g)
        np.fft.rfft2(g, (2, 5), (1, 0), "ortho") ; np.fft.irfft2(w, (2, 5), (1, 0), "ortho") ; np.fft.irfft2(w)
        np.fft.fftn(w, (5,), (0,), "forward") ; np.fft.ifftn(w, (2, 5), (-1, 0), "forward") ; np.fft.irfftn(w)
        np.fft.rfftn(g, (5,), (0,), "forward") ; np.fft.irfftn(w, (2, 6), (0, 1), "forward")
        np.fft.fftshift(m, 0) ; np.fft.fftshift(m) ; np.fft.ifftshift(m, (0, -1)) ; np.fft.ifftshift(c)
    """,
    "scipy": """
        scipy.integrate.trapezoid(m, b, 1.0, -1) ; scipy.integrate.trapezoid(m, dx=s, axis=0) ; scipy.linalg.det(q)
        scipy.linalg.inv(q) ; scipy.linalg.solve(q, g)
        scipy.linalg.solve(q, [1, 2, 3]) ; scipy.linalg.det(np.diag(i[:2]).astype("f4"))
        scipy.linalg.norm(g, 1, 0, True) ; scipy.linalg.norm(z) ; scipy.linalg.norm(i) ; scipy.linalg.norm(v)
        scipy.special.softmax(m, -1) ; scipy.special.softmax(i)
        scipy.special.softmax([s, 1]) ; scipy.special.softmax(f)
        scipy.special.logsumexp(m, 0, abs(v), True) ; scipy.special.logsumexp(m) ; scipy.special.logsumexp(i)
        scipy.special.logsumexp(s) ; scipy.special.logsumexp(h, (0, -1)) ; scipy.special.logsumexp(v, 1, g * g)
        scipy.special.logsumexp(v, b=2) ; scipy.special.logsumexp(f) ; scipy.special.logsumexp([0, -40 + v[0]])
    """,
    "pieces": """
        np.piecewise(a, [a < 1, a < 0], [lambda x: x * x, 2, np.sin]) ; np.piecewise(s, [s < 0, s > 1], [1, np.exp])
        np.piecewise(i, [i < 0], [0.5, lambda x: x / 2]) ; np.piecewise(m, [m > 0], [np.sqrt])
        np.piecewise(s, s > 0, [r, 1])
        np.piecewise(v, [v > 0], [lambda x: x - x.sum()])
        np.piecewise(a, [a > 0], [lambda x, y, z: x * y + z], s, z=r) ; np.piecewise(k, [k > 0], [1.5, -1.5])
        np.piecewise(a, [[True, False, True, False]], [np.cumsum]) ; np.piecewise(a, [True, False, True, False], [1, 2])
        np.piecewise([1.0, 2.0], [[s > 0, r > 0]], [s]) ; np.piecewise(v, [v > 0], [np.mean])
        np.vectorize(lambda x: x * x if x > 0 else 0.5)(c) ; np.vectorize(lambda x, y: x + y, [float])(i, c[:, None])
        np.vectorize(lambda x: x if x > 0 else 0)(v[:2]) * 1.0 ; np.vectorize(math.sin, otypes="d")(v[0])
        np.vectorize(pyfunc=abs)(z) ; np.vectorize(lambda x: 3 * x)(f)
        np.vectorize(lambda x: max(0, x))(v[:2]) * 1.0 ; np.vectorize(lambda x: x + x)(p)
    """,
    "constructors": """
        np.array(a, np.float32, copy=True, order="F", ndmin=2) ; np.array([[s, 1], (True, r)]) ; np.array(a, copy=None)
        np.array([a, i]) ; np.array(s, ndmin=1) ; np.array([k, 1]) ; np.array(v, int) ; np.array(a, bool) ; np.array(m)
        np.array([f[0], 0.1]) ; np.array([z[0], 1]) ; np.array([v[0], 2], int) ; np.array(a, copy=False, ndmin=2)
        np.asarray(m, float, "F", copy=None) ; np.asarray(a) ; np.asarray(a, copy=True) ; np.asarray(i, complex)
        np.asanyarray(m.T, float, "C", copy=None) ; np.ascontiguousarray(m.T, float) ; np.ascontiguousarray(s)
        np.ascontiguousarray(a) ; np.copy(m, "F") ; np.copy([s, r]) ; np.fromiter((x * 2 for x in a), float, 3)
        np.fromiter(v, int) ; np.fromiter(itertools.repeat(s), float, 2) ; np.zeros_like(m, int) ; np.zeros_like([s, 1])
        np.ones_like(p) ; np.ones_like(s) ; np.ones_like(i, shape=(2,))
        np.zeros_like(a=f) ; np.empty(np.shape(m)).shape
        np.empty_like(m).shape ; np.full_like(m, a) ; np.full_like(i, v[0])
        np.full_like(i, s, float) ; np.full_like(s, r)
        np.full_like(a, 2, shape=(2, 2)) ; np.shape([a, b]) ; np.ndim(s) ; np.size(m, -1) ; np.size(e) ; np.isscalar(s)
        np.isscalar(a) ; np.iterable(s) ; np.iterable(a) ; np.iscomplexobj(z) ; np.isrealobj([s, 1j])
        np.result_type(f, 1.0, i).itemsize ; np.result_type(f, float(s)).itemsize
        np.copyto(om, a, where=m > 0) or 0 ; np.copyto(o, s) or 0 ; np.copyto(oi, 2, where=p) or 0
        np.fill_diagonal(om, c) or 0 ; np.fill_diagonal(oq, s) or 0 ; np.fill_diagonal(om.T, [s, r]) or 0
        np.fill_diagonal(oq, m) or 0
    """,
}
GROUPS = {name: lines(text) for name, text in GROUPS.items()}
REFUSED = lines("""
    np.sum(a, where=p) ; np.max(a, initial=0) ; np.ravel(m, "K") ; np.pad(a, 1, "mean") ; np.where(a > 0) ; np.unique(a)
    np.nan_to_num(a, False) ; np.linspace(0, s, 3, retstep=True) ; np.linspace(0, s, 3, dtype=int) ; np.bincount(abs(i))
    np.roll(a, i) ; np.digitize(a, x) ; np.average(a, returned=True) ; np.interp(a, [1, 0], [0, 1]) ; np.take(a, p)
    np.block([[[s]]]) ; np.linalg.eigvalsh(q) ; np.linalg.cholesky(q, upper=True) ; scipy.linalg.solve(q, g, lower=True)
    np.clip(a, 0, 1, dtype="f4") ; np.piecewise(a, [a < 9], [np.cumsum]) ; np.fill_diagonal(oq, 1, True) or 0
    np.sum(g, 0, out=oi) ; np.sum(pm, 0, out=op) ; np.cumsum(u) ; np.trapezoid(p) ; np.trapezoid(v, u)
    np.argsort(i, kind="stable") ; np.all(z) ; np.convolve(u, u) ; np.zeros_like(a, float, "K", True, abs(i))
    np.piecewise(v, [v > 0], [lambda x: x / x.max(), 1]) ; np.piecewise(m[:2, :2], m[:2, :2] > 0, [1, 2])
    np.interp(a, [0, 1e-40], [0, 1]) ; scipy.linalg.solve(np.array([q, q]), c) ; np.block([[h[:1]], [m]])
""")


def parameters_of(name):
    """As NumPy or SciPy has them."""
    return list(inspect.signature(eval(name, dict(MODULES))).parameters.values())


def spellings(case):
    """A call as it is written, with all the keywords that it can have, and with the fewest."""
    call = ast.parse(case, mode="eval").body
    call = call.values[0] if type(call) is ast.BoolOp else call
    if type(call) is not ast.Call or (name := ast.unparse(call.func)) not in RULES:
        return [case]
    parameters = parameters_of(name)
    if any(x.kind is x.VAR_POSITIONAL for x in parameters) and len(call.args) > len(positional(parameters)):
        return [case]
    given = dict(zip(positional(parameters), map(ast.unparse, call.args), strict=False))
    given |= {x.arg: ast.unparse(x.value) for x in call.keywords}
    most = len(list(itertools.takewhile(given.__contains__, positional(parameters))))
    least = min(most, sum(x.kind is x.POSITIONAL_ONLY for x in parameters))

    def spelt(count):
        leading = positional(parameters)[:count]
        arguments = [*map(given.get, leading), *(f"{key}={x}" for key, x in given.items() if key not in leading)]
        return f"{name}({', '.join(arguments)})" + " or 0" * case.endswith(" or 0")

    return list(dict.fromkeys([case, spelt(least), spelt(most)]))


def positional(parameters):
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def listed(model):
    """The parameters of a model, which takes the recording first."""
    return [x.name for x in list(inspect.signature(model).parameters.values())[1:] if "VAR" not in x.kind.name]


def name_of(fn):
    return f"np.{SIGNATURES[fn].name if fn in SIGNATURES else fn.__name__}"


# The parameters that each rule lists.
RULES = {name_of(fn): listed(model) for fn, model in (COMPOSITES | CONSTRUCTORS).items()}
RULES |= {
    name_of(fn): [p.name for p in x.parameters if p.role not in ("absent", "any")] for fn, x in SIGNATURES.items()
}
RULES |= {name: listed(model) for name, model in linalg.FUNCTIONS.items()}

# By position, these would follow a parameter that is refused.
LATE = {("np.copyto", "where"), ("np.linspace", "axis"), ("np.logspace", "axis"), ("np.median", "keepdims")}
LATE |= {("np.nan_to_num", name) for name in ("nan", "posinf", "neginf")}
# Which of their results are NaN, and which infinite, depends on the order of the operations.
UNORDERED = "convolve correlate dot einsum gradient i0 inner linspace logsumexp poly trapezoid var".split()  # noqa: SIM905


def agree(case, found, expected, dtype):
    """A sum is good to the last places of its largest term, which is taken to be the largest result, or 1."""
    largest = np.max(abs(expected[np.isfinite(expected)]), initial=0)
    are_alike = are_close(found, expected, dtype, 64, largest if 0 < largest < 1e-100 else max(largest, 1))
    if any(name in case.text for name in UNORDERED):
        return are_alike | ~(np.isfinite(found) | np.isfinite(expected))
    return are_alike


@pytest.mark.parametrize("cases", batches(GROUPS, quick={"elements", "pieces"}))
def test_functions_agree(cases):
    check([text for case in cases for text in spellings(case)], POINTS, agree)


@pytest.mark.parametrize("case", REFUSED)
def test_a_call_without_a_rule_is_refused(case):
    check_refused(case, POINTS)


def test_every_rule_parameter_and_word_has_a_case():
    wanted, found = {(name,) for name in (*RULES, *map(name_of, MODELLED), "np.vectorize", "np.poly1d")}, set()
    for name, names in RULES.items():
        theirs = {x.name: x for x in parameters_of(name)}
        wanted |= {
            (name, x, "by position") for x in names if x in positional(theirs.values()) and (name, x) not in LATE
        }
        wanted |= {(name, x, "by keyword") for x in names if x in theirs and "KEYWORD" in theirs[x].kind.name}
    wanted |= {(name_of(fn), word) for fn, x in SIGNATURES.items() for p in x.parameters for word in p.words}
    for text in (text for cases in GROUPS.values() for case in cases for text in spellings(case)):
        for name, call in calls_in(text):
            leading = positional(parameters_of(name))[: len(call.args)] if name in RULES else ()
            found |= {(name,), *((name, x, "by position") for x in leading)}
            found |= {(name, x.arg, "by keyword") for x in call.keywords}
            found |= {(name, x.value) for x in ast.walk(call) if type(x) is ast.Constant}
    assert not sorted(wanted - found)
