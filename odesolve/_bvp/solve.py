"""Solving on one mesh after another, until the residual is within the tolerance."""

import enum
import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.trees import cast, read_row, write_row
from .._core.types import PyTree, Scalar
from .._system.damped import Root
from .._tracing.flow import repeat, when
from .collocation import Collocation
from .mesh import Mesh, Unknowns, buffer, each, part, with_part
from .newton import Aim, OnMesh, scales_of
from .refine import Assessed, assessed, is_degenerate, refined
from .sensitivity import StandIn

_MOST_MESHES = 60
# After so many meshes in a row on which Newton's method has failed, it starts again from the guess. It gives up at the
# last number of failures in all.
_PATIENCE, _MOST_FAILURES = 3, 9
# A solution is confirmed by one on another mesh whose components differ in size by no more than this share.
_CONFIRMED = 0.1
# Newton's tolerance is this share of the residual's, within these bounds.
_NEWTON_SHARE, _LOOSEST = 0.1, 1e-4
# After so many meshes it goes nearly to rounding. Where the field takes a root, a tiny error makes a large residual.
_FIRST_STRICT = 2
_ITERATIONS, _STRICT_ITERATIONS = 12, 40


class Status(enum.IntEnum):
    """The first four are SciPy's."""

    RUNNING = -1
    CONVERGED, MAX_NODES, SINGULAR, CONDITIONS_UNMET, DIVERGED, NONFINITE, UNRESOLVED, INVALID_MESH, NOT_POINTWISE = (
        range(9)
    )


class Guess(NamedTuple):
    """Only so many `intervals` are in use."""

    x: Array
    y: Array  # A row for each node.
    p: Array
    intervals: Scalar


class Limits(NamedTuple):
    tolerance: Array
    bc_tolerance: Array
    intervals: Scalar


class Solved(NamedTuple):
    mesh: Mesh
    z: Unknowns
    found: Assessed
    conditions: Array  # The residual of the boundary conditions.
    meshes: Scalar
    status: Scalar
    has_derivative: Scalar


def _guessed(equations: Collocation, guess: Guess, mesh: Mesh, rows: Array, is_wanted: Scalar) -> Array:
    """`rows` with the guess, which is a line between its nodes. Those are among the mesh's."""
    points = cast(equations.rule.points[:-1, None], rows.dtype)

    def add(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        own = jnp.minimum(carry[0] + cast(read_row(mesh.is_given, i), np.int32), guess.intervals - 1)
        (a, b), (first, last), left = part(guess.x, own, 2), part(guess.y, own, 2), read_row(mesh.x, i)
        length = jnp.where(i < mesh.count, read_row(mesh.x, i + 1) - left, 0)
        theta = (left - a + points * length) / (b - a)
        return own, write_row(carry[1], i, ((1 - theta) * first[None] + theta * last[None]).ravel())

    return each(jnp.where(is_wanted, mesh.count + 1, 0), add, (jnp.int32(-1), rows))[1]


def _copied(new: PyTree, old: PyTree, count: Scalar, length: int) -> PyTree:
    """`old` with the first rows of `new`."""
    return each(count, lambda i, old: with_part(old, i, part(new, i, length)), old, length)


class _Progress(NamedTuple):
    mesh: Mesh
    z: Unknowns
    meshes: Scalar
    failures: Scalar  # Of Newton's method: in all, and in a row.
    streak: Scalar
    status: Scalar
    sizes: Array  # Of the solution's components on the last mesh.
    error: Array  # The largest residual there, or error of the derivative.


def _status(old: _Progress, root: Root, found: Assessed, conditions: Array, limits: Limits) -> Scalar:
    is_accurate, are_met = found.largest <= limits.tolerance, jnp.all(abs(conditions) <= limits.bc_tolerance)
    has_failed = ~root.is_found & (old.failures + 1 >= _MOST_FAILURES)
    is_finite = (found.largest < np.inf) & jnp.all(jnp.isfinite(conditions))
    is_stuck = ~(root.is_regular & is_finite) & (old.streak + 1 >= _PATIENCE) & (old.failures == old.streak)
    cases = [
        (is_accurate & are_met & root.is_regular, Status.CONVERGED),
        ((has_failed | is_stuck) & ~is_finite, Status.NONFINITE),
        (is_stuck, Status.SINGULAR),
        (has_failed, Status.DIVERGED),
        (is_accurate & root.is_found & (old.meshes >= 9), Status.CONDITIONS_UNMET),
        (old.meshes + 1 >= _MOST_MESHES, Status.UNRESOLVED),
    ]
    return jnp.select([x for x, _ in cases], [np.int32(x) for _, x in cases], np.int32(Status.RUNNING))


def _on_finer_mesh(
    equations: Collocation, old: _Progress, found: Assessed, limits: Limits, splits_all: Scalar
) -> tuple[_Progress, Scalar, Scalar]:
    """Also whether it fits within the limits, and whether it is sound too. If not, the mesh stays as it is."""
    (mesh, z), length = old[:2], equations.form.batch
    finer, new, fits = refined(equations, mesh, z, found, limits.tolerance, limits.intervals, splits_all)
    is_sound = fits & ~is_degenerate(finer, length)
    rows = jnp.where(is_sound, finer.count + 1, 0)
    x, is_given, values = _copied((*finer[:2], new.rows), (*mesh[:2], z.rows), rows, length)
    mesh = Mesh(x, is_given, jnp.where(is_sound, finer.count, mesh.count))
    return old._replace(mesh=mesh, z=Unknowns(values, z.p)), fits, is_sound


def _next(equations: Collocation, guess: Guess, limits: Limits, stand_in: StandIn | None, old: _Progress) -> _Progress:
    mesh, on_mesh, eps = old.mesh, OnMesh(equations, old.mesh), float(jnp.finfo(old.mesh.x.dtype).eps)
    restarts = (old.meshes == 0) | (old.streak >= _PATIENCE)
    z = Unknowns(_guessed(equations, guess, mesh, old.z.rows, restarts), jnp.where(restarts, guess.p, old.z.p))
    tolerance = jnp.clip(_NEWTON_SHARE * limits.tolerance, eps**0.5, max(_LOOSEST, eps**0.4))
    is_strict = (old.meshes - old.failures >= _FIRST_STRICT) & (old.streak == 0)
    iterations = jnp.where(is_strict, np.int32(_STRICT_ITERATIONS), np.int32(_ITERATIONS))
    root = on_mesh.solved(z, Aim(jnp.where(is_strict, eps**0.63, tolerance), tolerance, iterations, old.streak == 1))
    z, least_pivot = root.x
    found, sizes = assessed(equations, mesh, z), on_mesh.sizes(z)[: equations.form.size]
    status = _status(old, root, found, equations.conditions(equations.ends(mesh, z)), limits)

    # A solution may need a finer mesh for its derivative. So does one that the mesh's error alone may have allowed, as
    # at a resonance.
    is_solved = status == Status.CONVERGED
    if stand_in is not None:
        found = when(is_solved, lambda found: stand_in.added(equations, mesh, z, found), found)
    has_changed = jnp.any(abs(sizes - old.sizes) > _CONFIRMED * scales_of(sizes))
    is_doubtful = is_solved & (least_pivot < limits.tolerance) & has_changed
    wants_more = is_solved & (is_doubtful | (found.largest > limits.tolerance)) & (old.meshes + 1 < _MOST_MESHES)

    goes_on, failed = (status == Status.RUNNING) | wants_more, cast(~root.is_found, np.int32)
    streak = failed * (jnp.where(restarts, 0, old.streak) + 1)
    new = _Progress(mesh, z, old.meshes + 1, old.failures + failed, streak, status, sizes, found.largest)
    room = limits._replace(intervals=jnp.where(goes_on, limits.intervals, 0))
    new, fits, is_sound = _on_finer_mesh(equations, new, found, room, ~root.is_found | is_doubtful)
    cases = [is_sound, is_solved | ~goes_on, ~root.is_found, fits]
    ends = [np.int32(Status.RUNNING), status, np.int32(Status.DIVERGED), np.int32(Status.UNRESOLVED)]
    return new._replace(status=jnp.select(cases, ends, np.int32(Status.MAX_NODES)))


def _start(equations: Collocation, guess: Guess, room: int) -> _Progress:
    size, points, length, *_ = equations.form
    like = guess.x[0], jnp.array(True), jnp.zeros((points - 1) * size, guess.y.dtype)
    x, is_given, rows = buffer(room + 2 * length, like)

    def add(i: Array, carry: tuple[Array, Array, Scalar]) -> tuple[Array, Array, Scalar]:
        node, is_rising = read_row(guess.x, i), (i == 0) | (read_row(guess.x, i) > read_row(guess.x, i - 1))
        return *write_row(carry[:2], i, (node, like[1])), carry[2] & is_rising & jnp.isfinite(node)

    x, is_given, is_valid = each(guess.intervals + 1, add, (x, is_given, jnp.array(True)))
    zero, status = jnp.int32(0), jnp.where(is_valid, np.int32(Status.RUNNING), np.int32(Status.INVALID_MESH))
    mesh = Mesh(x, is_given, guess.intervals)
    z = Unknowns(_guessed(equations, guess, mesh, rows, ~is_valid), guess.p)
    return _Progress(mesh, z, zero, zero, zero, status, jnp.zeros(size, x.dtype), jnp.zeros((), x.dtype))


def solve(equations: Collocation, guess: Guess, limits: Limits, room: int, stand_in: StandIn | None = None) -> Solved:
    """Its buffers have so much `room` for intervals, and two batches to spare. It has no derivative."""
    step, length = functools.partial(_next, equations, guess, limits, stand_in), equations.form.batch
    end = repeat(lambda x: x.status == Status.RUNNING, step, _start(equations, guess, room))
    mesh, z = end[:2]
    is_pointwise = equations.is_pointwise(equations.batch(mesh, z.rows[: length + 1], np.int32(0)), z.p)
    status = jnp.where(is_pointwise, end.status, np.int32(Status.NOT_POINTWISE))
    has_derivative = (status == Status.CONVERGED) & (end.error <= jnp.sqrt(limits.tolerance))
    conditions = equations.conditions(equations.ends(mesh, z))
    return Solved(mesh, z, assessed(equations, mesh, z), conditions, end.meshes, status, has_derivative)
