"""One solve of `solve_bvp`: its functions as real equations, and their solution as SciPy's result."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from ..._bvp.collocation import Collocation, Form, beside
from ..._bvp.derivative import Found, pieces, solved
from ..._bvp.solve import Guess, Limits, Solved, Status, solve
from ..._core.errors import InputError
from ..._core.memory import require_memory
from ..._core.trees import cast, read_row, stop_gradient
from ..._linalg.dense import product
from ..._linalg.jacobian import automatic_mode
from ..._native.fusing import fused
from ..._native.readiness import may_be_native
from ..._native.subroutines import subroutine
from ..._numpy.form import Function
from ..._tracing.closure import closure_convert
from ..._tracing.jit import cached_jit
from ..bvp_arguments import Given, Sizes
from .bvp_result import MESSAGES, BVPResult, TracedPolynomials
from .host import passing_on_interrupts
from .stepper import on_host_device

# How many intervals go into one call of `fun`: if it is compiled, and if it is called back.
BATCHES = 8, 64
# Up to so many real components, five points in an interval cost less than the further intervals that four would need.
_LARGEST_WITH_FIVE = 6
# Outside a transform, the room for intervals is one of these times a power of the other, so that few need compiling.
_LEAST_ROOM, _ROOM_FACTOR = 1024, 16
_AMPLE = 2**28  # Room that takes more bytes is had only once a solve has shown that it needs it.


def _real_size(y: Any) -> int:
    return len(y) * (2 if y.dtype.kind == "c" else 1)


def points_for(y: Any) -> int:
    return 5 if _real_size(y) <= _LARGEST_WITH_FIVE else 4


def _bytes(given: Given, room: int) -> int:
    """Most of it is the factors."""
    values = points_for(given.y) * _real_size(given.y)
    return room * values * (values + 2 * _real_size(given.y) + _real_size(given.p) + 16) * given.x.dtype.itemsize


def _require_room(given: Given, room: int) -> None:
    what = f"A mesh of {room:,} nodes with {len(given.y):,} components"
    require_memory(_bytes(given, room), what, "Lower `max_nodes`.")


def _real(x: Any, axis: int = 0) -> Any:
    """The real parts, and then any imaginary ones."""
    xp = np if type(x) is np.ndarray else jnp
    return xp.concatenate([x.real, x.imag], axis) if x.dtype.kind == "c" else x


def _joined(x: Any, is_complex: bool, axis: int = 0) -> Any:
    if not is_complex:
        return x
    if type(x) is not np.ndarray:
        return lax.complex(*jnp.split(x, 2, axis))
    real, imaginary = np.split(x, 2, axis)
    return real + 1j * imaginary


class _Singular(NamedTuple):
    matrix: Any
    at_start: Any  # (I − S)⁺, which gives y′(a) from the rest of the field.

    @classmethod
    def of(cls, matrix: Any) -> "_Singular | None":
        if matrix is None:
            return None
        xp = np if type(matrix) is np.ndarray else jnp
        return cls(matrix, xp.linalg.pinv(np.eye(len(matrix), dtype=matrix.dtype) - matrix))

    def added(self, distances: Array, y: Array, f: Array) -> Array:
        is_start = (distances == 0)[None]
        term = product(self.matrix, y) / cast(jnp.where(is_start, 1, distances[None]), y.dtype)
        return jnp.where(is_start, product(self.at_start, f), f + term)


class _Shape(NamedTuple):
    sizes: Sizes
    points: int
    is_complex: bool
    room: int


def _equations(
    functions: tuple[Function, Function], singular: _Singular | None, span: tuple[Array, Array], shape: _Shape
) -> Collocation:
    a = span[0]
    (fun, bc), batch = (x.bound() for x in functions), BATCHES[functions[0].program.is_on_host]
    size, count = (x * (1 + shape.is_complex) for x in shape.sizes[:2])
    joined, zero = functools.partial(_joined, is_complex=shape.is_complex), jnp.zeros((), a.dtype)

    def f(x: Array, y: Array, p: Array, a: Array, singular: _Singular | None) -> Array:
        y = joined(y)
        rates = fun(zero, jnp.concatenate([cast(x, y.dtype), y.ravel(), joined(p)])).reshape(y.shape)
        return _real(rates if singular is None else singular.added(x - a, y, rates))

    def conditions(first: Array, last: Array, p: Array) -> Array:
        return _real(bc(zero, jnp.concatenate([joined(first), joined(last), joined(p)])))

    x, y, p = (jnp.zeros(n, a.dtype) for n in (batch * shape.points, size, count))
    operands = x, y[:, None] + x[None], p, a, singular
    f_alone = Partial(*closure_convert(f, *operands))
    bc_alone = Partial(*closure_convert(conditions, y, y, p))
    modes = {automatic_mode(f_alone, 1, *operands), automatic_mode(bc_alone, 0, y, y, p)}
    mode: Any = next(x for x in ("finite_difference", "reverse", "forward") if x in modes)
    return Collocation(f_alone, bc_alone, span, singular, Form(size, shape.points, batch, mode, shape.is_complex))


@cached_jit
def _eager(functions: Any, singular: Any, x: Array, y: Array, numbers: Array, shape: _Shape) -> tuple[Array, ...]:
    """The `numbers` are the counts of intervals, the tolerances and p. Each array costs time to pass."""
    intervals, most = cast(numbers[:2], np.int32)
    equations = _equations(functions, singular, (x[0], read_row(x, intervals)), shape)

    def whole(equations: Collocation, guess: Guess, limits: Limits) -> tuple[Array, ...]:
        mesh, z, found, conditions, meshes, status, _ = solve(equations, guess, limits, shape.room)
        counts = cast(jnp.stack([mesh.count, meshes, status]), x.dtype)
        return jnp.concatenate([counts, equations.ends(mesh, z), conditions]), mesh.x, *found[:3]

    return subroutine(whole)(equations, Guess(x, y, numbers[4:], intervals), Limits(numbers[2], numbers[3], most))


def _room_for(count: int) -> int:
    return _LEAST_ROOM if count <= _LEAST_ROOM else _ROOM_FACTOR * _room_for(-(-count // _ROOM_FACTOR))


def _least_room(given: Given) -> int:
    """For `max_nodes`, in whole batches."""
    return -(-given.max_nodes // BATCHES[1]) * BATCHES[1]


def _rooms(given: Given) -> list[int]:
    """To be tried in turn: the largest that is cheap, and then larger ones up to `max_nodes`."""
    rooms = [_room_for(len(given.x) - 1)]
    while rooms[-1] < given.max_nodes - 1:
        larger = _ROOM_FACTOR * rooms[-1]
        rooms = [larger] if _bytes(given, larger) <= _AMPLE else [*rooms, larger]
    return [x if _bytes(given, x) <= _AMPLE else min(x, _least_room(given)) for x in rooms]


def solve_eagerly(functions: Any, given: Given, sizes: Sizes) -> tuple[BVPResult, list[tuple[np.ndarray, np.ndarray]]]:
    """Also, for each function, a point of the solution and what it gave there."""
    x, y = np.zeros(_room_for(len(given.x)), given.x.dtype), _real(given.y).T
    rows, singular = np.zeros((len(x), y.shape[1]), x.dtype), _Singular.of(given.singular)
    x[: len(y)], rows[: len(y)] = given.x, y
    for room in _rooms(given):
        _require_room(given, room)
        counts = len(y) - 1, min(room, given.max_nodes - 1)
        numbers = np.array([*counts, given.tol, given.bc_tol, *_real(given.p)], x.dtype)
        with on_host_device(), passing_on_interrupts():
            shape = _Shape(sizes, points_for(given.y), given.y.dtype.kind == "c", room)
            summary, *arrays = map(np.asarray, _eager(functions, singular, x, rows, numbers, shape))
        if summary[2] != Status.MAX_NODES:
            break
    if summary[2] == Status.NOT_POINTWISE:
        raise InputError(MESSAGES[Status.NOT_POINTWISE])
    return _eager_result(summary, arrays, given, sizes)


def _eager_result(summary: np.ndarray, arrays: list[np.ndarray], given: Given, sizes: Sizes) -> tuple[BVPResult, Any]:
    from scipy.interpolate import PPoly  # It takes long to import.

    (count, meshes, status), is_complex, size = map(int, summary[:3]), given.y.dtype.kind == "c", _real_size(given.y)
    places = np.cumsum([size, size, _real_size(given.p)])
    first, last, p, conditions = (_joined(x, is_complex) for x in np.split(summary[3:], places))
    x, residuals = arrays[0][: count + 1].copy(), arrays[2][:count].copy()
    polynomials, slopes = (_joined(arrays[i][:count], is_complex, 2) for i in (1, 3))
    y, yp = np.concatenate([polynomials[:, 0], last[None]]).T, np.concatenate([slopes[:, 0], slopes[-1:, 1]]).T
    with np.errstate(all="ignore"):
        scaled = polynomials / (x[1:] - x[:-1])[:, None, None] ** np.arange(polynomials.shape[1])[:, None]
    sol = PPoly.construct_fast(np.ascontiguousarray(scaled.transpose(1, 0, 2)[::-1]), x, True, 1)
    result = BVPResult(message=MESSAGES[Status(status)], success=status == 0, status=status, x=x, sol=sol)
    if status == Status.UNRESOLVED:
        result["message"] += f" The residual is largest near x = {x[np.argmax(residuals)]:.6g}."
    result.update(p=p if sizes.takes_p else None, y=y, yp=yp, rms_residuals=residuals, niter=meshes)
    # Inside the mesh, each slope is that of the interval to the right, and lacks no singular term.
    nodes = beside(x[1:-1], x[2:])
    rates = yp[:, 1:-1] if given.singular is None else yp[:, 1:-1] - given.singular @ y[:, 1:-1] / (nodes - x[0])
    inside = np.concatenate([nodes, y[:, 1:-1].ravel(), p]), rates.ravel()
    return result, [inside, (np.concatenate([first, last, p]), conditions)]


def _padded_result(found: Found, result: Solved, shape: _Shape, nodes: int) -> dict[str, Any]:
    """The last node fills the rest, so `y[:, -1]` and a plot are as they are in SciPy."""
    polynomials, slopes, p = pieces(found, result.z)
    polynomials, slopes = (_joined(x[:nodes], shape.is_complex, 2) for x in (polynomials, slopes))
    count, index = result.mesh.count, np.arange(nodes, dtype=np.int32)

    def at_nodes(firsts: Array, last: Array) -> Array:
        return jnp.where(index[None] < count, firsts.T, last[:, None])

    return {
        "x": jnp.where(index < count, found.x[:nodes], found.equations.span[1]),
        "sol": TracedPolynomials(jnp.where(index <= count, found.x[:nodes], np.inf), polynomials, count),
        "p": _joined(p, shape.is_complex) if shape.sizes.takes_p else None,
        "y": at_nodes(polynomials[:, 0], jnp.sum(read_row(polynomials, count - 1), 0)),
        "yp": at_nodes(slopes[:, 0], read_row(slopes, count - 1)[1]),
        "rms_residuals": jnp.where(index[:-1] < count, result.found.residuals[: nodes - 1], 0),
    }


@cached_jit
def _transformed(functions: Any, given: Given, shape: _Shape) -> BVPResult:
    def whole() -> BVPResult:
        x, dtype = given.x, given.x.dtype
        equations = _equations(functions, singular, (x[0], x[-1]), shape)
        intervals = jnp.maximum(len(x) - jnp.sum(x == x[-1], dtype=np.int32), 1)
        guess = Guess(x, _real(given.y).T, _real(given.p), intervals)
        limits = Limits(cast(given.tol, dtype), cast(given.bc_tol, dtype), np.int32(given.max_nodes - 1))
        result = solved(equations, *stop_gradient((guess, limits)), shape.room)
        arrays = _padded_result(Found.of(equations, result), result, shape, given.max_nodes)
        return BVPResult(success=result.status == Status.CONVERGED, status=result.status, **arrays, niter=result.meshes)

    singular = _Singular.of(given.singular)
    return fused(whole) if may_be_native() else whole()


def solve_transformed(functions: Any, given: Given, sizes: Sizes) -> BVPResult:
    room = _least_room(given)
    _require_room(given, room)
    tol, bc_tol = (np.asarray(x) if np.isscalar(x) else x for x in (given.tol, given.bc_tol))
    given = given._replace(tol=tol, bc_tol=bc_tol)
    return _transformed(functions, given, _Shape(sizes, points_for(given.y), given.y.dtype.kind == "c", room))
