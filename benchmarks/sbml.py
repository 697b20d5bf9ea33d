"""From an SBML file to a vector field in plain Python, as a code generator would write it.

Each reaction is one scalar expression, and a piecewise formula is a `where`. States are concentrations in constant
compartments. Events, delays and algebraic rules are not read.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import libsbml
import numpy as np

_INFIX = {
    libsbml.AST_PLUS: "+",
    libsbml.AST_MINUS: "-",
    libsbml.AST_TIMES: "*",
    libsbml.AST_DIVIDE: "/",
    libsbml.AST_POWER: "**",
    libsbml.AST_FUNCTION_POWER: "**",
    libsbml.AST_RELATIONAL_LT: "<",
    libsbml.AST_RELATIONAL_LEQ: "<=",
    libsbml.AST_RELATIONAL_GT: ">",
    libsbml.AST_RELATIONAL_GEQ: ">=",
    libsbml.AST_RELATIONAL_EQ: "==",
    libsbml.AST_LOGICAL_AND: "&",
    libsbml.AST_LOGICAL_OR: "|",
}
_CALLS = {
    libsbml.AST_FUNCTION_EXP: "exp",
    libsbml.AST_FUNCTION_LN: "log",
    libsbml.AST_FUNCTION_SIN: "sin",
    libsbml.AST_FUNCTION_ABS: "abs",
}
_NAME = re.compile(r"\bs_(\w+)")  # The id `x` of SBML, which is an identifier, becomes `s_x`.


def _code(node: Any) -> str:
    kind, parts = node.getType(), [_code(node.getChild(i)) for i in range(node.getNumChildren())]
    if kind in (libsbml.AST_NAME, libsbml.AST_NAME_TIME):
        return "t" if kind == libsbml.AST_NAME_TIME else f"s_{node.getName()}"
    if node.isNumber() or kind == libsbml.AST_CONSTANT_PI:
        value = node.getValue()
        return f"({int(value) if value.is_integer() and abs(value) < 1e6 else value!r})"
    if kind == libsbml.AST_MINUS and len(parts) == 1:
        return f"(-{parts[0]})"
    if kind in _INFIX:
        if _INFIX[kind] in "+*" and node.getChild(0).getType() == kind:  # Python allows only 200 nested brackets.
            parts[0] = parts[0][1:-1]
        return "(" + f" {_INFIX[kind]} ".join(parts) + ")"
    if kind in _CALLS:
        return f"jnp.{_CALLS[kind]}({parts[0]})"
    if kind == libsbml.AST_FUNCTION_LOG:
        return f"(jnp.log({parts[1]}) / jnp.log({parts[0]}))"
    if kind == libsbml.AST_FUNCTION_ROOT:
        return f"({parts[1]} ** (1 / {parts[0]}))"
    if kind == libsbml.AST_FUNCTION_PIECEWISE:
        result = parts.pop() if len(parts) % 2 else "jnp.nan"
        for value, condition in reversed(list(zip(parts[::2], parts[1::2], strict=True))):
            result = f"jnp.where({condition}, {value}, {result})"
        return result
    raise NotImplementedError(libsbml.formulaToL3String(node))


def _function(arguments: str, definitions: dict[str, str], results: str) -> Callable[..., Any]:
    """It gives `results`, from the `definitions` that they need."""
    lines, seen = [], set()

    def define(expression: str) -> None:
        for name in _NAME.findall(expression):
            if name not in seen:
                seen.add(name)
                define(definitions[name])
                lines.append(f"    s_{name} = {definitions[name]}")

    define(results)
    scope = {"jnp": jnp, "np": np, "nan": 0.0}  # A value that the file leaves unset.
    exec("\n".join([f"def function({arguments}):", *lines, f"    return {results}"]), scope)
    return scope["function"]


def _stack(expressions: Iterable[str]) -> str:
    return f"jnp.array([{', '.join(expressions)}], float)"


def _first_value(species: Any) -> str:
    size = f"s_{species.getCompartment()}"
    if species.isSetInitialAmount():
        return repr(species.getInitialAmount()) + ("" if species.getHasOnlySubstanceUnits() else f" / {size}")
    return repr(species.getInitialConcentration()) + (f" * {size}" if species.getHasOnlySubstanceUnits() else "")


def read(path: Path) -> Any:
    """The document, with its functions written out and every parameter global."""
    document = libsbml.readSBML(str(path))
    for option in ("expandFunctionDefinitions", "promoteLocalParameters"):
        properties = libsbml.ConversionProperties()
        properties.addOption(option, True)
        document.convert(properties)
    return document


class Model:
    """It has `field(t, y, p)`, and `initial(q)`, which gives `(y0, p)`.

    `q` has the values of `inputs`. NaN there leaves a state at the file's own first value. The field has an
    expression for each reaction, unless it is written `as_arrays`.
    """

    def __init__(self, document: Any, inputs: Sequence[str], as_arrays: bool) -> None:
        model = document.getModel()
        rules = {x.getVariable(): _code(x.getMath()) for x in model.getListOfRules() if x.isAssignment()}
        rates = {x.getVariable(): _code(x.getMath()) for x in model.getListOfRules() if x.isRate()}
        rules |= {x.getId(): _code(x.getKineticLaw().getMath()) for x in model.getListOfReactions()}
        species = {x.getId(): x for x in model.getListOfSpecies()}
        self.concentrations = {name for name, x in species.items() if not x.getHasOnlySubstanceUnits()}
        self._volumes = {
            name: x.getCompartment() if name in self.concentrations else None
            for name, x in species.items()
            if not (name in rules or name in rates or x.getConstant() or x.getBoundaryCondition())
        }
        self._stoichiometry = [
            (x.getSpecies(), reaction.getId(), sign * (1 if math.isnan(x.getStoichiometry()) else x.getStoichiometry()))
            for reaction in model.getListOfReactions()
            for sign, side in ((-1, reaction.getListOfReactants()), (1, reaction.getListOfProducts()))
            for x in side
            if x.getSpecies() in self._volumes
        ]
        start = {x.getId(): repr(x.getValue()) for x in model.getListOfParameters()}
        start |= {x.getId(): repr(x.getSize()) for x in model.getListOfCompartments()}
        start |= {name: _first_value(x) for name, x in species.items()}
        start |= {x.getSymbol(): _code(x.getMath()) for x in model.getListOfInitialAssignments()}

        self.states = [*self._volumes, *rates]
        self.constants = [x for x in start if x not in rules and x not in self.states]
        self.inputs = [x for x in inputs if x in start and x not in rules]
        for i, name in enumerate(self.inputs):
            start[name] = f"jnp.where(jnp.isnan(q[{i}]), {start[name]}, q[{i}])" if name in self.states else f"q[{i}]"
        both = ", ".join(_stack(f"s_{x}" for x in group) for group in (self.states, self.constants))
        self.initial = _function("q, t=0.0", start | rules, both)

        self._places = {x: ("y", i) for i, x in enumerate(self.states)}
        self._places |= {x: ("p", i) for i, x in enumerate(self.constants)}
        scope = rules | {x: f"{array}[{i}]" for x, (array, i) in self._places.items()}
        if as_arrays:
            self.field = self._array_field(scope, list(rates.values()))
        else:
            self.field = _function("t, y, p", scope, _stack([*map(self._rate, self._volumes), *rates.values()]))

    def _rate(self, species: str) -> str:
        terms = [
            {1: "+", -1: "-"}.get(count, f"+ {count} *") + f" s_{reaction}"
            for name, reaction, count in self._stoichiometry
            if name == species
        ]
        volume = self._volumes[species]
        return f"({' '.join(terms)})" + (f" / s_{volume}" if volume else "") if terms else "0.0"

    def _array_field(self, scope: dict[str, str], other_rates: list[str]) -> Callable[..., Any]:
        """Gathers, one expression for each form of rate law, and a scatter."""
        places, ruled, forms = dict(self._places), [], {}
        for reaction in dict.fromkeys(x[1] for x in self._stoichiometry):
            used = _NAME.findall(scope[reaction])
            for name in (x for x in used if x not in places):
                places[name] = "s__ruled", len(ruled)
                ruled.append(f"s_{name}")
            form = _NAME.sub(lambda match: places[match[1]][0] + "[np.array({})]", scope[reaction])
            forms.setdefault(form, {})[reaction] = [places[x][1] for x in used]
        order = {reaction: i for i, reaction in enumerate(x for group in forms.values() for x in group)}
        fluxes = [
            f"jnp.broadcast_to({form.format(*map(list, zip(*group.values(), strict=True)))}, {len(group)})"
            for form, group in forms.items()
        ]
        entries = [(places[species][1], order[reaction], count) for species, reaction, count in self._stoichiometry]
        rows, columns, counts = (f"np.array({list(x)})" for x in zip(*entries, strict=True))
        volumes = [places[x][1] if x else -1 for x in self._volumes.values()]
        totals = f"jnp.zeros({len(volumes)}).at[{rows}].add({counts} * s__fluxes[{columns}])"
        rates = f"jnp.concatenate([{totals} / jnp.append(p, 1.0)[np.array({volumes})], {_stack(other_rates)}])"
        scope = scope | {"_ruled": _stack(ruled), "_fluxes": f"jnp.concatenate([{', '.join(fluxes)}])"}
        return _function("t, y, p", scope, rates)
