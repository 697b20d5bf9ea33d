"""Compiled peers, each with a compiled right-hand side that is generated from the problem's own Python function.

They need what `sundials.py` does, and the `peers` dependency group.
"""

import functools
import importlib.util
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
import sympy.codegen.rewriting

from .published import Problem, without_jax
from .sundials import compiled_cvode

Solve = Callable[[float], Any]
"""From `rtol` to the final state."""


def _symbolic(problem: Problem, state: str, parameter: str) -> tuple[list[Any], list[Any]]:
    """The state's symbols and the field's expressions, with names from the two format strings."""
    y = [sympy.Symbol(state.format(i)) for i in range(len(problem.y0))]
    p = [sympy.Symbol(parameter.format(i)) for i in range(len(problem.args))]
    field = without_jax(problem.f, sqrt=np.vectorize(sympy.sqrt))(0, np.array(y), np.array(p))
    return y, [sympy.sympify(x).replace(lambda x: x == 1.5, lambda _: sympy.Rational(3, 2)) for x in field]


def cvode(problem: Problem) -> Solve:
    y, field = _symbolic(problem, "y[{}]", "p[{}]")

    def function(name: str, values: Any) -> str:
        lines = "".join(f"out[{i}] = {sympy.ccode(x)};\n" for i, x in enumerate(values) if x != 0)
        return f"static void {name}(const double *y, const double *p, double *restrict out) {{\n{lines}}}\n"

    header = (
        f"#define N {len(y)}\n" + function("field", field) + function("jacobian", sympy.Matrix(field).jacobian(y).T)
    )
    return compiled_cvode(header, problem.y0, problem.args, problem.t1, problem.atol_over_rtol)


def diffsol(method: str, problem: Problem) -> Solve:
    import pydiffsol

    y, field = _symbolic(problem, "y{}", "p{}")
    squares = sympy.codegen.rewriting.create_expand_pow_optimization(4)
    constants = "".join(f"p{i} {{ {float(value)!r} }}\n" for i, value in enumerate(problem.args))
    start = ", ".join(f"{name} = {float(value)!r}" for name, value in zip(y, problem.y0, strict=True))
    slopes = ", ".join(sympy.ccode(squares(x)) for x in field)
    ode = pydiffsol.Ode(
        f"{constants}u_i {{ {start} }}\nF_i {{ {slopes} }}\n".replace("e+", "e"),
        matrix_type=pydiffsol.nalgebra_dense,
        ode_solver=getattr(pydiffsol, method),
    )
    nothing, end = np.zeros(0), np.array([problem.t1])

    def run(rtol: float) -> np.ndarray:
        ode.rtol, ode.atol = rtol, rtol * problem.atol_over_rtol
        try:
            return ode.solve_dense(nothing, end).ys[:, -1]
        except (RuntimeError, ValueError):
            return np.nan * problem.y0

    return run


def lsoda(problem: Problem, method: str = "lsoda") -> Solve:
    import numba
    import numbalsoda

    _, field = _symbolic(problem, "y[{}]", "p[{}]")
    shared, field = sympy.cse(field)
    lines = [*(f"{name} = {x}" for name, x in shared), *(f"out[{i}] = {x}" for i, x in enumerate(field))]
    scope: dict[str, Any] = {"sqrt": math.sqrt}
    exec(
        "\n    ".join(
            ["def field(t, y, out, p):", *(re.sub(r"(x\d+)\*\*\(3/2\)", r"(\1*sqrt(\1))", x) for x in lines)]
        ),
        scope,
    )
    compiled, ends = numba.cfunc(numbalsoda.lsoda_sig)(scope["field"]), np.array([problem.t0, problem.t1])

    def run(rtol: float) -> np.ndarray:
        ys, succeeded = getattr(numbalsoda, method)(
            compiled.address, problem.y0, ends, problem.args, rtol, rtol * problem.atol_over_rtol, 10**6
        )
        return ys[-1] if succeeded else np.nan * problem.y0

    return run


def taylor_system(problem: Problem) -> list[tuple[Any, Any]]:
    import heyoka

    y, field = _symbolic(problem, "y{:02}", "p{:02}")
    numbers = {sympy.Symbol(f"p{i:02}"): float(x) for i, x in enumerate(problem.args)}
    return [(heyoka.from_sympy(a), heyoka.from_sympy(b.subs(numbers))) for a, b in zip(y, field, strict=True)]


def taylor(problem: Problem) -> Solve:
    """heyoka compiles a Taylor method of its own order for each tolerance. Long fields need its compact mode."""
    import heyoka

    system = taylor_system(problem)

    @functools.cache
    def integrator(rtol: float) -> Any:
        return heyoka.taylor_adaptive(system, problem.y0, tol=rtol, compact_mode=len(system) > 10, fast_math=True)

    def run(rtol: float) -> np.ndarray:
        own = integrator(rtol)
        own.time, own.state[:] = problem.t0, problem.y0
        own.propagate_until(problem.t1)
        return own.state

    return run


# It has no wheel for Python 3.11.
HAS_HEYOKA = importlib.util.find_spec("heyoka") is not None
PEERS: dict[str, Callable[[Problem], Solve]] = {
    "CVODE": cvode,
    "diffsol BDF": functools.partial(diffsol, "bdf"),
    "diffsol ESDIRK34": functools.partial(diffsol, "esdirk34"),
    "numbalsoda LSODA": lsoda,
}
NONSTIFF_PEERS: dict[str, Callable[[Problem], Solve]] = {
    "diffsol Tsit45": functools.partial(diffsol, "tsit45"),
    "numbalsoda DOP853": functools.partial(lsoda, method="dop853"),
} | ({"heyoka": taylor} if HAS_HEYOKA else {})
