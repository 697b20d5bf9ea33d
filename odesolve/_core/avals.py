"""Abstract values, including the axes over which they vary inside `jax.shard_map`."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import unmapped_aval
from jax.interpreters import ad

from .kinds import is_array
from .types import PyTree

Axes = frozenset[Hashable]


def avals_of(tree: PyTree) -> PyTree:
    """Whole abstract values: a `ShapeDtypeStruct` would lose the varying axes."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.core.AbstractValue) else jax.typeof(x), tree)


def stacked(avals: PyTree, length: int, axis: int = 0) -> PyTree:
    """The abstract values with a new `axis`."""
    return jax.tree.map(lambda aval: unmapped_aval(length, axis, aval), avals)


def zeros_of(avals: PyTree) -> PyTree:
    def zeros(aval: Any) -> Any:
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):  # For a key, JAX would give a tangent's zeros.
            return vary(jnp.zeros(aval.shape, aval.dtype), varying_axes(aval))
        return ad.zeros_like_aval(aval)

    return jax.tree.map(zeros, avals)


def mesh_of(tree: PyTree) -> Any:
    """The abstract mesh of the first leaf that has one, or `None`."""
    return next((x.sharding.mesh for x in jax.tree.leaves(avals_of(tree)) if not x.sharding.mesh.empty), None)


def on_set_mesh(avals: PyTree) -> PyTree:
    """On the explicit mesh that is set, if any. A `jit` traced for a value with no mesh takes no sharded batch."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or not mesh.are_all_axes_explicit:
        return avals
    return jax.tree.map(lambda x: x.update(sharding=x.sharding.update(mesh=mesh)), avals)


def flat_mesh(devices: int, tree: PyTree) -> Any:
    """The mesh of `tree`, or else one axis of all devices."""
    return mesh_of(tree) or jax.sharding.AbstractMesh((devices,), ("odesolve_devices",), (jax.sharding.AxisType.Auto,))


def on_mesh_of(tree: PyTree, avals: list[Any]) -> list[Any]:
    """`avals`, of which those that have no mesh get that of `tree`. `vmap` over an explicit axis needs that."""
    if (mesh := mesh_of(tree)) is None:
        return avals
    return [x.update(sharding=jax.NamedSharding(mesh, x.sharding.spec)) if x.sharding.mesh.empty else x for x in avals]


def placed(tree: PyTree, mesh: Any, *axes: Any) -> PyTree:
    """On an explicit mesh, `tree` with these axes sharded. Elsewhere that is left to XLA."""
    if mesh is None or not mesh.are_all_axes_explicit:
        return tree
    return jax.sharding.reshard(tree, jax.NamedSharding(mesh, jax.P(*axes)))


def in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying_axes(tree: PyTree) -> Axes:
    """The manual mesh axes over which any leaf differs from device to device."""
    typed = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array | jax.core.AbstractValue))
    return frozenset().union(*(avals_of(x).manual_axis_type.varying for x in typed))


def vary(tree: PyTree, axes: Axes) -> PyTree:
    """Mark every array as varying over `axes`, so that it can share a loop carry with one that does."""
    if not axes:
        return tree

    def vary_leaf(x: Any) -> Any:
        missing = tuple(axes - varying_axes(x)) if is_array(x) else ()
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary_leaf, tree)
