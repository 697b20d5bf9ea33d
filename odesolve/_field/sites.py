"""Which operations of a flat field are switches, and how each is to be located."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from .._tracing.jaxprs import walk
from .._tracing.primitives import LOGICAL, MOVING, READS, SUMS
from .continuity import Continuity
from .flatten import is_gate, is_marked_fixed, jumps
from .intervals import can_be_bounded
from .stairs import Division, is_real, stairs_of

_LINEAR = MOVING | SUMS | {"convert_element_type", "copy", "neg", "pvary", "select_n", "sub"}


class Motion(enum.IntEnum):
    """How a value changes while every switch is held."""

    NONE = 0
    AFFINE = 1  # In time, so that the root of a switch has a formula.
    CURVED = 2  # With time alone, by operations that have bounds, so that a search misses no root.
    WATCHED = 3  # With the state, or with time in some other way. Steps can only be sampled.


class Flow(NamedTuple):
    """What a value depends on."""

    motion: Motion = Motion.NONE
    depth: int = 0  # Of the switches that it follows from.
    sources: frozenset[int] = frozenset()  # The function's inputs: its constants, the time, then the state.
    follows_watched: bool = False
    has_slope: bool = False  # Whether it follows from the time or the state by some way with no `stop_gradient`.
    is_staircase: bool = False  # Whether it follows from a timed switch, other than as the place in a table.
    may_pulse: bool = False  # Whether it follows in that way from a comparison of the time, or of such a staircase.


class Site(NamedTuple):
    equation: JaxprEqn
    stairs: Any  # `None` for an operation that is not one of the `Stairs`.
    flow: Flow  # Of its position.

    @property
    def aval(self) -> Any:
        return self.equation.outvars[0].aval

    @property
    def sources(self) -> frozenset[int]:
        return self.flow.sources

    @property
    def is_fixed(self) -> bool:
        """Whether a `stop_gradient` before or after it keeps its time from moving."""
        return is_marked_fixed(self.equation) or not self.flow.has_slope


class Sites(NamedTuple):
    located: list[Site]
    others: list[Site]  # They jump, but cannot be held.
    may_pulse: bool = False  # Whether steps across the timed ones could miss something.
    reads_tables: bool = False  # Whether a timed one chooses a row.


def _joined(flows: list[Flow]) -> Flow:
    motion, depth, sources, *flags = zip(Flow(), *flows, strict=True)
    follows_watched, *others = map(any, flags)
    fastest = Motion.WATCHED if follows_watched and max(motion) else max(motion)
    return Flow(fastest, max(depth), frozenset().union(*sources), follows_watched, *others)


def _is_linear(equation: JaxprEqn, moving: list[bool]) -> bool:
    name = equation.primitive.name
    if not all(map(is_real, equation.outvars)):
        return False
    return name in _LINEAR or (name in ("mul", "dot_general") and not all(moving)) or (name == "div" and not moving[1])


def _through(equation: JaxprEqn, flows: list[Flow]) -> Flow:
    """The flow of the results of an operation that is no switch."""
    name, flow, moving = equation.primitive.name, _joined(flows), [bool(x.motion) for x in flows]
    if name == "stop_gradient":
        flow = flow._replace(has_slope=False)
    elif name in READS:
        flow = flow._replace(is_staircase=flows[0].is_staircase, may_pulse=flows[0].may_pulse)
    elif flow.is_staircase and any(x.primitive.name in LOGICAL for x in walk([equation])):
        flow = flow._replace(may_pulse=True)
    if flow.motion == Motion.NONE or (flow.motion == Motion.AFFINE and _is_linear(equation, moving)):
        return flow
    return flow._replace(motion=max(flow.motion, Motion.CURVED if can_be_bounded(equation, moving) else Motion.WATCHED))


def _site(equation: JaxprEqn, flows: list[Flow]) -> Site:
    flow, stairs = _joined(flows), stairs_of(equation)
    has_moving_edges = stairs is not None and any(flows[i].motion for i in stairs.fixed)
    return Site(equation, stairs, flow._replace(motion=Motion.WATCHED) if has_moving_edges else flow)


def _beyond(site: Site) -> Flow:
    """The flow of a switch's result."""
    flow, stairs = site.flow, site.stairs
    if stairs is None:
        return flow._replace(motion=Motion.WATCHED)
    is_timed, is_smooth = flow.motion != Motion.WATCHED, isinstance(stairs, Division) and stairs.gives_remainder
    return flow._replace(
        motion=flow.motion if is_smooth else Motion.NONE,
        depth=flow.depth + 1,
        follows_watched=not is_timed,
        is_staircase=flow.is_staircase or is_timed,
        may_pulse=flow.may_pulse or flow.is_staircase or (is_timed and stairs.has_one_edge),
    )


def find_sites(jaxpr: Jaxpr, constants: int, continuity: Continuity) -> Sites:
    """The function's inputs are so many `constants`, the time, and then the state."""
    motions = [Motion.NONE] * constants + [Motion.AFFINE] + [Motion.WATCHED] * len(jaxpr.invars)
    flows = {x: Flow(motions[i], 0, frozenset([i]), has_slope=i >= constants) for i, x in enumerate(jaxpr.invars)}
    sites, reads_tables = [], False

    def flows_of(atoms: Sequence[Any]) -> list[Flow]:
        return [Flow() if isinstance(x, Literal) else flows[x] for x in atoms]

    for equation in jaxpr.eqns:
        operands = flows_of(equation.invars)
        flow = _joined(operands)
        if flow.motion and jumps(equation) and not (max(flow.sources) > constants and continuity.holds_at(equation)):
            sites.append(_site(equation, operands))
            result = _beyond(sites[-1])
        else:
            result = operands[1] if is_gate(equation) else _through(equation, operands)
            reads_tables |= flow.is_staircase and any(x.primitive.name in READS for x in walk([equation]))
        flows |= dict.fromkeys(equation.outvars, result)
    located, others = ([x for x in sites if (x.stairs is None) == flag] for flag in (False, True))
    return Sites(located, others, _joined(flows_of(jaxpr.outvars)).may_pulse, reads_tables)
