"""Which operations of a flat field are switches, and how each is to be located."""

import enum
import functools
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from .._tracing.primitives import MOVING, SUMS
from .continuity import Continuity
from .flatten import is_gate, jumps
from .intervals import can_be_bounded
from .stairs import Division, is_real, stairs_of

# The most elements of switches that are located ahead of the steps, and that are watched in each step.
MOST_TIMED, MOST_WATCHED = 4096, 128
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


class Site(NamedTuple):
    equation: JaxprEqn
    stairs: Any  # `None` for an operation that is not one of the `Stairs`.
    flow: Flow  # Of its position.

    @property
    def aval(self) -> Any:
        return self.equation.outvars[0].aval


class Sites(NamedTuple):
    located: list[Site]
    others: list[Site]  # They jump, but cannot be held.

    @property
    def crowded_out(self) -> list[Site]:
        """The timed ones for which there was no room."""
        return [x for x in self.others if x.stairs is not None and x.flow.motion != Motion.WATCHED]


def _joined(flows: list[Flow]) -> Flow:
    motion, depth, sources, follows = zip(Flow(), *flows, strict=True)
    if any(follows) and max(motion):
        motion = (Motion.WATCHED,)
    return Flow(max(motion), max(depth), frozenset().union(*sources), any(follows))


def _is_linear(equation: JaxprEqn, moving: list[bool]) -> bool:
    name = equation.primitive.name
    if not all(map(is_real, equation.outvars)):
        return False
    return name in _LINEAR or (name in ("mul", "dot_general") and not all(moving)) or (name == "div" and not moving[1])


def _through(equation: JaxprEqn, flows: list[Flow]) -> Flow:
    """The flow of the results of an operation that is no switch."""
    flow, moving = _joined(flows), [bool(x.motion) for x in flows]
    if flow.motion == Motion.NONE or (flow.motion == Motion.AFFINE and _is_linear(equation, moving)):
        return flow
    return flow._replace(motion=max(flow.motion, Motion.CURVED if can_be_bounded(equation, moving) else Motion.WATCHED))


def _beyond(site: Site) -> Flow:
    """The flow of a switch's result."""
    flow, is_smooth = site.flow, isinstance(site.stairs, Division) and site.stairs.gives_remainder
    return Flow(flow.motion if is_smooth else Motion.NONE, flow.depth + 1, flow.sources, flow.motion == Motion.WATCHED)


def find_sites(jaxpr: Jaxpr, constants: int) -> Sites:
    """The function's inputs are so many `constants`, the time, and then the state."""
    sites = _find_sites(jaxpr, constants, MOST_TIMED)
    # To locate the starts of pulses but not their ends would begin long steps inside them.
    return _find_sites(jaxpr, constants, 0) if sites.crowded_out else sites


def _find_sites(jaxpr: Jaxpr, constants: int, most_timed: int) -> Sites:
    motions = [Motion.NONE] * constants + [Motion.AFFINE] + [Motion.WATCHED] * len(jaxpr.invars)
    flows = {x: Flow(motions[i], 0, frozenset([i])) for i, x in enumerate(jaxpr.invars)}
    continuity, sites, room = functools.cache(lambda: Continuity(jaxpr)), Sites([], []), [most_timed, MOST_WATCHED]
    for equation in jaxpr.eqns:
        operands = [Flow() if isinstance(x, Literal) else flows[x] for x in equation.invars]
        result, flow = operands[1] if is_gate(equation) else _through(equation, operands), _joined(operands)
        is_switch = flow.motion and jumps(equation)
        if is_switch and not (max(flow.sources) > constants and continuity().holds_at(equation)):
            stairs = stairs_of(equation)
            if stairs is not None and any(operands[i].motion for i in stairs.fixed):
                flow = flow._replace(motion=Motion.WATCHED)
            site, is_watched = Site(equation, stairs, flow), flow.motion == Motion.WATCHED
            if stairs is not None and site.aval.size <= room[is_watched]:
                room[is_watched] -= site.aval.size
                sites.located.append(site)
                result = _beyond(site)
            else:
                sites.others.append(site)
                result = flow._replace(motion=Motion.WATCHED)
        flows |= dict.fromkeys(equation.outvars, result)
    return sites
