"""Reading and re-running jaxprs equation by equation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from .._core.types import Leaves

Rule = Callable[[JaxprEqn, Leaves], Sequence[Any]]
# The named scope of our own code whose comparisons only piece together a continuous function.
CONTINUOUS = "odesolve_continuous"


def opened(jaxpr: Any) -> tuple[Jaxpr, Leaves]:
    """A jaxpr and its constants, whether or not it is closed."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def callee(equation: JaxprEqn) -> Any:
    """The jaxpr of one of the `CALLS`."""
    return equation.params["call_jaxpr" if "call_jaxpr" in equation.params else "jaxpr"]


def solver_of(equation: JaxprEqn, operands: Sequence[Any]) -> tuple[Any, Leaves]:
    """The jaxpr that gives the value of a `custom_linear_solve`, and those of the `operands` that it takes."""
    counts = equation.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    return equation.params["jaxprs"].solve, [*operands[first : first + counts.solve], *operands[sum(counts) :]]


def with_params(equation: JaxprEqn, **params: Any) -> JaxprEqn:
    return equation.replace(params=equation.params | params)


class Environment:
    """The values of a jaxpr's variables while it is being interpreted."""

    def __init__(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        self._values = dict(zip(variables, values, strict=True))

    def read(self, atoms: Sequence[Any]) -> Leaves:
        return [atom.val if isinstance(atom, Literal) else self._values[atom] for atom in atoms]

    def write(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        self._values.update(zip(variables, values, strict=True))

    def extended(self, variables: Sequence[Any], values: Sequence[Any]) -> "Environment":
        return Environment([*self._values, *variables], [*self._values.values(), *values])

    def run(self, equations: Iterable[JaxprEqn], rule: Rule) -> None:
        for equation in equations:
            self.write(equation.outvars, rule(equation, self.read(equation.invars)))


def apply_equation(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    primitive = equation.primitive
    # The source information lets errors and profiles point at the user's line.
    with source_info_util.user_context(equation.source_info.traceback), equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def interpret(jaxpr: Jaxpr, operands: Sequence[Any], rule: Rule) -> Leaves:
    """Run `jaxpr` on its constants and then its arguments, with `rule` applying each equation."""
    environment = Environment([*jaxpr.constvars, *jaxpr.invars], operands)
    environment.run(jaxpr.eqns, rule)
    return environment.read(jaxpr.outvars)


def called(closed: Any, operands: Sequence[Any], rule: Rule) -> Leaves:
    """The same for a jaxpr that may hold its own constants, as that of a call or a branch does."""
    jaxpr, constants = opened(closed)
    return interpret(jaxpr, [*constants, *operands], rule)


def inlining(rule: Rule) -> Rule:
    """`rule`, applied also within calls of jitted functions, which disappear."""

    def apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
        if equation.primitive.name != "jit":
            return rule(equation, operands)
        return called(callee(equation), operands, apply)

    return apply


def walk(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The equations, and those of every call, branch and loop body among them."""
    for equation in equations:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from walk(inner.eqns)


def upstream(equations: Sequence[JaxprEqn], atoms: Iterable[Any]) -> list[JaxprEqn]:
    """Those of the `equations` that are needed to compute the `atoms`, in order."""
    needed, found = set(map(id, atoms)), []
    for equation in reversed(equations):
        if not needed.isdisjoint(map(id, equation.outvars)):
            found.append(equation)
            needed.update(map(id, equation.invars))
    return found[::-1]


def scan_counts(equation: JaxprEqn) -> tuple[int, int]:
    """How many operands are constants, and how many the carry."""
    body, _ = opened(equation.params["jaxpr"])  # JAX's versions keep the counts differently; the ranks always tell.

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer[::-1], inner[::-1], strict=False))

    carry = unstacked(equation.outvars, body.outvars)
    return unstacked(equation.invars, body.invars) - carry, carry
