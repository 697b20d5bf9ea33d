"""Mapping a function over a large batch, on all devices and in bounded memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.avals import in_shard_map, mesh_of, placed
from .._core.checks import optional_count, require_function, show
from .._core.errors import InputError
from .._core.kinds import is_traced
from .._core.raising import Describe, raise_if
from .._core.screens import Bar, Shared
from .._core.types import Leaves, PyTree
from .._tracing.jit import cached_jit, split_arrays
from .chunked import Chunked, padded
from .reductions import Reduction, is_choice, reduction_of

_AXIS = "odesolve_ensemble"


def ensemble(
    fn: Callable[[PyTree], PyTree],
    inputs: PyTree,
    *,
    reduce: PyTree = None,
    chunk_size: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool = False,
) -> PyTree:
    """`jax.vmap(fn)(inputs)`, divided among devices and run in chunks, with the results reduced on the way.

    Choose it over `vmap` to use several cores, accelerators or machines, or when the batch does not fit in memory.
    It can be compiled and differentiated, also with respect to what `fn` closes over.

    Args:
        fn: A function of one member.
        inputs: A pytree whose arrays each have a row for every member. The members share its other leaves.
        reduce: `"sum"`, `"mean"`, `"var"`, `"std"`, `"min"`, `"max"`, a `Histogram`, or `None` to keep a row for every
            member. A pytree of those chooses for each part of the result.
        chunk_size: The most members that a device runs at once. By default, as many as fit in about 256 MiB.
        devices: By default those of the mesh that is set or that the inputs are on, and otherwise all.
        progress: Whether to show a bar on standard error.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import ODETerm, Tsit5, diffeqsolve, ensemble
        >>> def final(rate):
        ...     return diffeqsolve(ODETerm(lambda t, y, k: -k * y), Tsit5(), 0, 1, 0.1, 1.0, rate).ys[0]
        >>> round(float(ensemble(final, jnp.linspace(0, 1, 10_000), reduce="mean")), 3)
        0.632
    """
    require_function("fn", fn, "member")
    _count_members(inputs)
    for choice in jax.tree.leaves(reduce, is_leaf=is_choice):
        reduction_of(choice)
    if not isinstance(progress, bool):
        raise InputError(f"`progress` must be True or False, but got {show(progress)}.")
    mesh = _mesh(devices, split_arrays((fn, inputs))[0])
    if isinstance(mesh, jax.sharding.Mesh):
        fn, inputs, reduce = jax.tree.map(functools.partial(_released, mesh), (fn, inputs, reduce))
    result, failures = _ensemble(fn, inputs, reduce, optional_count("chunk_size", chunk_size, 1), mesh, progress)
    for describe, (count, details) in failures:
        result = raise_if(count > 0, result, describe, count, *details)
    return result


def _count_members(inputs: PyTree) -> int:
    shapes = [x.shape for x in split_arrays(inputs)[0]]
    if any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape):
        raise InputError(f"`inputs` has the symbolic shapes {shapes}. To export a batch of any size, use `vmap`.")
    counts = {shape[0] if shape else 0 for shape in shapes}
    if len(counts) != 1 or 0 in counts:
        came = f"arrays of shapes {shapes}" if shapes else show(inputs)
        raise InputError(
            f"`inputs` must hold arrays that all have a row for each of one or more members, but got {came}. "
            "Let `fn` close over arrays that the members share."
        )
    return counts.pop()


def _mesh(devices: Any, arrays: Leaves) -> Any:
    """`None` if the members stay where they are."""
    given = jax.sharding.get_abstract_mesh()
    if devices is None:
        if in_shard_map():
            return None
        found = mesh_of(arrays) if given.empty else given
        if found is not None or jax.device_count() == 1:
            return found
        devices = jax.devices()
    listed = list(devices) if isinstance(devices, Sequence | np.ndarray) else []
    if not listed or not all(isinstance(x, jax.Device) for x in listed) or len(set(listed)) < len(listed):
        raise InputError(f"`devices` must list distinct devices, as `jax.devices()` does, but got {show(devices)}.")
    if not given.empty:
        raise InputError("`devices` cannot be chosen where a mesh is set, or inside `shard_map`. Leave it out.")
    return jax.sharding.Mesh(np.array(listed), (_AXIS,), (jax.sharding.AxisType.Auto,))


def _released(mesh: Any, x: Any) -> Any:
    """An array that is committed to other devices could not enter the program."""
    if not isinstance(x, jax.Array) or is_traced(x) or not x.committed or getattr(x.sharding, "mesh", None) == mesh:
        return x
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P()))


def _describe(describe: Describe, total: int, count: Any, number: Any, *details: Any) -> str:
    return f"{describe(*details)} This is member {number} of the ensemble; {count} of {total} failed."


@cached_jit
def _ensemble(
    fn: Callable[[PyTree], PyTree], inputs: PyTree, reduce: PyTree, chunk_size: int | None, mesh: Any, progress: bool
) -> tuple[PyTree, list[tuple[Describe, PyTree]]]:
    total, (arrays, skeleton) = _count_members(inputs), split_arrays(inputs)
    workers = 1 if mesh is None else mesh.size
    device = mesh.devices.flat[0] if isinstance(mesh, jax.sharding.Mesh) else jax.devices()[0]
    local = len(mesh.local_devices) if isinstance(mesh, jax.sharding.Mesh) else -(-workers // jax.process_count())
    bar = Shared(Bar(), local)
    report = (lambda first, fraction: bar.report(int(first), float(fraction))) if progress else None
    share = Chunked(lambda rows: fn(skeleton.fill(rows)), reduce, total, chunk_size, device.platform == "cpu", report)

    each = -(-total // workers)
    operands = (
        each * jnp.arange(workers),
        [x if total == each * workers else padded(placed(x, mesh), each * workers) for x in arrays],
    )
    if mesh is None:
        parts, recipe = share(*operands)
    else:
        split = jax.P(mesh.axis_names)
        divided = jax.shard_map(lambda *x: share(*x), mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
        parts, recipe = divided(*placed(operands, mesh, mesh.axis_names))

    def whole(reduction: Reduction | None, part: PyTree) -> PyTree:
        if reduction is not None:
            return reduction.result(reduction.merged(placed(part, mesh)))
        return part if len(part) == total else placed(part, mesh)[:total]

    results = list(map(whole, recipe.reductions(reduce), parts))
    count = len(results) - len(recipe.describers)
    describers = [functools.partial(_describe, x, total) for x in recipe.describers]
    return recipe.skeleton.fill(results[:count]), list(zip(describers, results[count:], strict=True))
