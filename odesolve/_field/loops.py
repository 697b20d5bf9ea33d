"""Bringing some operations of a field out of a loop, where the searches for switches and tables can see them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from .._core.types import Leaves
from .._tracing.closure import closure_convert
from .._tracing.jaxprs import Environment, Rule, apply_equation, called, opened, scan_counts, upstream

# An operation stays in its loop if all its turns at once would need an array of more elements than this.
_LARGEST = 2**25

Choose = Callable[[Sequence[JaxprEqn], Callable[[JaxprEqn], bool]], list[JaxprEqn]]
"""From the equations of a loop's body and a test of whether one can leave it, those that are to leave."""


def unrolled(equation: JaxprEqn, operands: Leaves, rule: Rule) -> Leaves:
    """A `scan`, with `rule` applying each equation of each turn."""
    constants, carry, rows = _parted(equation, operands)
    way, outputs = -1 if equation.params["reverse"] else 1, []
    for i in range(equation.params["length"])[::way]:
        results = called(equation.params["jaxpr"], [*constants, *carry, *(x[i] for x in rows)], rule)
        carry, output = results[: len(carry)], results[len(carry) :]
        outputs.append(output)
    return [*carry, *map(jnp.stack, zip(*outputs[::way], strict=True))]


def fissioned(equation: JaxprEqn, operands: Leaves, rule: Rule, choose: Choose) -> Sequence[Any]:
    """A loop whose chosen operations are computed before it. `rule` applies each equation.

    One can leave a `scan` if it does not feed itself through the carry, and is then computed for all turns at once. It
    can leave a `while` loop if it does not read the carry.
    """
    fission = _scan_fissioned if equation.primitive.name == "scan" else _while_fissioned
    try:
        outputs = None if equation.effects else fission(equation, operands, rule, choose)
    except NotImplementedError:  # Some operation cannot be batched.
        outputs = None
    return apply_equation(equation, operands) if outputs is None else outputs


def _parted(scan: JaxprEqn, operands: Leaves) -> tuple[Leaves, Leaves, Leaves]:
    """The constants, the carry and the rows."""
    fixed, carried = scan_counts(scan)
    return operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]


class _Body:
    """That of a loop, as `rule` rewrites it. It takes the `constants`, a carry of so many arrays, and then any rows."""

    def __init__(self, closed: Any, constants: Leaves, carried: int, rule: Rule) -> None:
        avals = [x.aval for x in opened(closed)[0].invars]
        flat, own = closure_convert(lambda *x: called(closed, x, rule), *avals, hoist=False)
        self._jaxpr, self._rule, self._constants = flat.jaxpr, rule, [*own, *constants]
        self.equations, self._carry = flat.jaxpr.eqns, flat.jaxpr.invars[len(self._constants) :][:carried]

    def carries_behind(self, equations: Sequence[JaxprEqn]) -> list[int]:
        """Those that the `equations` follow from within one turn."""
        needed = upstream(self.equations, _results(equations))
        read = {id(x) for equation in needed for x in equation.invars}
        return [i for i, x in enumerate(self._carry) if id(x) in read]

    def feeds_itself(self, equation: JaxprEqn) -> bool:
        """Whether a later turn of it follows from its result."""
        carries = set(self.carries_behind([equation]))
        while True:
            ends = [self._jaxpr.outvars[i] for i in carries]
            needed = upstream(self.equations, ends)
            handed_on = (i for i, x in enumerate(self._carry) if any(x is end for end in ends))
            more = {*carries, *self.carries_behind(needed), *handed_on}
            if more == carries:
                return any(x is equation for x in needed)
            carries = more

    def largest(self, equation: JaxprEqn) -> int:
        """The size of the largest array that is computed for it."""
        return max(math.prod(x.aval.shape) for x in _results(upstream(self.equations, equation.outvars)))

    def results(self, equations: Sequence[JaxprEqn], inputs: Leaves) -> Leaves:
        """Those of some `equations` in one turn."""
        environment = Environment(self._jaxpr.invars, [*self._constants, *inputs])
        environment.run(upstream(self.equations, _results(equations)), self._rule)
        return environment.read(_results(equations))

    def turn(self, inputs: Leaves, done: Sequence[JaxprEqn] = (), results: Sequence[Any] = ()) -> Leaves:
        """Its outputs, given the `results` of some equations that are `done`."""
        environment = Environment([*self._jaxpr.invars, *_results(done)], [*self._constants, *inputs, *results])
        skipped = set(map(id, done))
        environment.run((x for x in self.equations if id(x) not in skipped), self._rule)
        return environment.read(self._jaxpr.outvars)


def _results(equations: Sequence[JaxprEqn]) -> list[Any]:
    return [x for equation in equations for x in equation.outvars]


def _scan_fissioned(equation: JaxprEqn, operands: Leaves, rule: Rule, choose: Choose) -> Leaves | None:
    constants, first, rows = _parted(equation, operands)
    body = _Body(equation.params["jaxpr"], constants, len(first), rule)
    length, reverse = equation.params["length"], equation.params["reverse"]
    early = choose(body.equations, lambda x: 0 < length * body.largest(x) <= _LARGEST and not body.feeds_itself(x))
    if not early:
        return None

    def history(i: int) -> Any:
        """Of one carry. It gets a loop of its own, so that a counter does not seem to depend on what the others do."""

        def turn(carry: Leaves, row: Leaves) -> tuple[Leaves, Any]:
            return body.turn([*carry, *row])[: len(first)], carry[i]

        return lax.scan(turn, first, rows, length, reverse)[1]

    def early_results(carries: dict[int, Any], row: Leaves) -> Leaves:
        return body.results(early, [*(carries.get(i, x) for i, x in enumerate(first)), *row])

    def rest(carry: Leaves, given: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
        outputs = body.turn([*carry, *given[0]], early, given[1])
        return outputs[: len(carry)], outputs[len(carry) :]

    histories = {i: history(i) for i in body.carries_behind(early)}
    results = jax.vmap(early_results, axis_size=length)(histories, rows)
    last, stacked = lax.scan(rest, first, (rows, results), length, reverse)
    return [*last, *stacked]


def _while_fissioned(equation: JaxprEqn, operands: Leaves, rule: Rule, choose: Choose) -> Leaves | None:
    tested, fixed = equation.params["cond_nconsts"], equation.params["body_nconsts"]
    of_test, constants, first = operands[:tested], operands[tested : tested + fixed], operands[tested + fixed :]
    body = _Body(equation.params["body_jaxpr"], constants, len(first), rule)
    early = choose(body.equations, lambda x: not body.carries_behind([x]))
    if not early:
        return None
    results = body.results(early, first)

    def goes_on(carry: Leaves) -> Any:
        return called(equation.params["cond_jaxpr"], [*of_test, *carry], apply_equation)[0]

    return lax.while_loop(goes_on, lambda carry: body.turn(carry, early, results), first)
