"""`solve_bvp`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import require_function
from .._core.kinds import is_traced
from .._numpy.form import Function
from . import bvp_arguments
from .arguments import require
from .bvp_arguments import Given, Sizes
from .checking import MismatchError, compare
from .compiling import Compiler
from .functions import Source
from .late import is_eager
from .solve_ivp import as_tuple, with_precision
from .with_jax.bvp import BATCHES, points_for, solve_eagerly, solve_transformed
from .with_jax.bvp_result import BVPResult


class _Sample(NamedTuple):
    """A function's one argument stands where the state of `solve_ivp` does. There is no time."""

    t0: Any
    t1: Any
    y0: np.ndarray


class _Function(Compiler):
    """`fun` or `bc`."""

    called_back = (
        "odesolve cannot trace every function, so the solve calls back into Python. {} That is slow, and gradients are "
        "unavailable."
    )

    def __init__(self, source: Source, sample: np.ndarray, args: tuple[Any, ...], is_eager: bool) -> None:
        super().__init__(_Sample(np.float64(0), np.float64(1), sample), args, is_eager)
        self.source = source
        self.try_to_compile(source)

    def function(self, *shape: int) -> Function:
        """With results of this `shape`, if it is called back."""
        function = self.function_of(self.source._replace(shape=shape))
        self.advise()
        return function

    def agrees(self, point: np.ndarray, values: np.ndarray) -> bool:
        """Whether the user's function gives the `values` that its trace did. If not, it is called back from now on."""
        if (compiled := self.compiled.get(self.source.name)) is None or compiled.uses_jax:
            return True
        try:
            with np.errstate(all="ignore"):
                own = functools.partial(self.source.call, args=self.args)
                compare(self.source, own, [(self.given.t0, point)], values[None], False)
        except MismatchError:
            self.call_back(self.source.name, "gives other values at the solution than its trace does")
        return not self.reasons


def _packed(x: Any, y: Any, p: Any) -> np.ndarray:
    return np.concatenate([x, y.ravel(), p])


def _functions(fun: Any, bc: Any, given: Given, sizes: Sizes, args: tuple[Any, ...]) -> tuple[_Function, _Function]:
    names = ("p",) * sizes.takes_p + ("arg",) * len(args)
    require_function("fun", fun, "x", "y", *names)
    require_function("bc", bc, "ya", "yb", *names)
    x, y, p = (np.ones(value.shape, value.dtype) if is_traced(value) else value for value in given[:3])
    nodes = np.arange(BATCHES[False] * points_for(given.y)) % len(x)
    samples = _packed(x[nodes], y[:, nodes], p), _packed(y[:, 0], y[:, -1], p)
    sources = (
        Source("fun", functools.partial(bvp_arguments.field, sizes), fun, (len(y), len(nodes))),
        Source("bc", functools.partial(bvp_arguments.conditions, sizes), bc, (len(y) + len(p),)),
    )
    first, second = (_Function(*pair, args, is_eager()) for pair in zip(sources, samples, strict=True))
    return first, second


def _solved(fun: _Function, bc: _Function, given: Given, sizes: Sizes) -> BVPResult:
    columns = BATCHES[bool(fun.reasons)] * points_for(given.y)
    functions = fun.function(sizes.states, columns), bc.function(sizes.states + sizes.parameters)
    if not fun.is_eager:
        return solve_transformed(functions, given, sizes)
    try:
        result, checks = solve_eagerly(functions, given, sizes)
    except Exception:
        try:
            fun.require_rules(), bc.require_rules()  # type: ignore[func-returns-value]
        except MismatchError as error:
            (fun if error.args[0] == "fun" else bc).call_back(*error.args)
            return _solved(fun, bc, given, sizes)
        raise
    if errors := fun.errors + bc.errors:
        raise errors[0]
    are_right = [own.agrees(*check) for own, check in zip((fun, bc), checks, strict=True)]
    return result if all(are_right) else _solved(fun, bc, given, sizes)


@with_precision
def solve_bvp(
    fun: Callable[..., Any],
    bc: Callable[..., Any],
    x: Any,
    y: Any,
    p: Any = None,
    S: Any = None,
    fun_jac: Any = None,
    bc_jac: Any = None,
    tol: Any = 1e-3,
    max_nodes: int = 1000,
    verbose: int = 0,
    bc_tol: Any = None,
    *,
    args: Any = None,
) -> BVPResult:
    """Solve y′ = `fun(x, y)` with `bc(y(a), y(b)) = 0`, with the arguments and results of `scipy.integrate.solve_bvp`.

    It compiles on its first call, and new numbers or a finer mesh do not compile it again. Under `jit`, `vmap` and
    `grad` it uses JAX's precision, and its arrays repeat their last node up to `max_nodes`. Derivatives reach
    `args`, whatever the functions close over, and the two ends of `x`.

    Args:
        fun: `fun(x, y)`, or `fun(x, y, p)` with parameters. `x` has the shape (m,) and `y` (n, m), for any m, and it
            returns the shape (n, m). It may use NumPy or JAX. One that cannot be traced is called back, with a warning.
        bc: `bc(ya, yb)`, or `bc(ya, yb, p)`. It returns a residual for each component and each parameter.
        x: The first mesh, from a to b. Its nodes stay in the mesh, and `fun` may jump at them.
        y: A guess at the solution on it, of shape (n, len(x)). Make it complex for a complex solution.
        p: A guess at the unknown parameters, if there are any.
        S: The matrix of a singular term S y / (x − a), which is added to `fun`. `bc` must then imply S y(a) = 0.
        fun_jac: Not needed, and not used.
        bc_jac: Likewise.
        tol: The most that the root mean square of |y′ − f| / (1 + |f|) may be on any interval.
        max_nodes: The most nodes that the mesh may have.
        verbose: With 1 or 2, it prints how the solve ended, outside a transform.
        bc_tol: The most that any residual of `bc` may be. By default it is `tol`.
        args: A tuple that is passed on to `fun` and `bc`, after their other arguments.

    Returns:
        An object with `sol`, the solution as a function of x; `p`; the mesh `x`, with `y` and `yp` on it;
        `rms_residuals` on its intervals; `niter`, the number of meshes; `success`, `message`, and `status`, which is 0
        for a success.

    Example:
        >>> import numpy as np
        >>> from odesolve import solve_bvp
        >>> result = solve_bvp(
        ...     lambda x, y: np.vstack([y[1], -np.exp(y[0])]), lambda ya, yb: [ya[0], yb[0]],
        ...     np.linspace(0, 1, 5), np.zeros((2, 5)),
        ... )
        >>> print(result.sol(0.5)[0].round(4))
        0.1405
    """
    require(verbose in (0, 1, 2), "verbose", "be 0, 1 or 2", verbose)
    given = bvp_arguments.checked(x, y, p, S, tol, bc_tol, max_nodes)
    sizes = Sizes(len(given.y), len(given.p))
    result = _solved(*_functions(fun, bc, given, sizes, as_tuple(args)), given, sizes)
    if verbose and is_eager():
        worst = np.max(result.rms_residuals)
        print(f"{result.message} Meshes: {result.niter}, nodes: {len(result.x)}, largest residual: {worst:.2e}.")
    return result
