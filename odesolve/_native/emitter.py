"""Writing the code for a graph. A large array is updated in place if nothing reads its old value."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

from . import flow
from .arrays import Array, Formula, Stored, empty, in_memory, moves, reads, whole, write
from .code import Code
from .contracting import CONTRACTING
from .graph import Block, Node, Var, all_nodes
from .indexing import INDEXING, is_spare
from .memory import Storage, touch
from .moving import MOVING, Site
from .reducing import REDUCING
from .tiles import from_registers, to_registers
from .values import Value, any_set, equal, select

RULES = MOVING | INDEXING | REDUCING | CONTRACTING
# Formulas call one another, so a longer chain would exhaust Python's stack.
_DEEPEST_FORMULA = 24
# An inner loop of up to so many nodes does not look for Ctrl-C, which would slow it.
_TIGHT_LOOP = 32

Homes = dict[Var, Stored]
"""The memory in which each large result of a branch or loop is left."""


class Emitter:
    """`special` has rules for further nodes. Those take the node and its operands, and give a list."""

    def __init__(self, code: Code, special: Mapping[str, Callable[..., Sequence[Array]]]) -> None:
        self.code = code
        self._special: dict[str, Callable[..., Sequence[Array]]] = {"while": self._while, "cond": self._cond, **special}
        self._values: dict[Var, Array] = {}

    def run(self, block: Block) -> list[Array]:
        for node in block.nodes:
            operands = [self._values[x] for x in node.inputs]
            if node.name in self._special:
                results = self._special[node.name](node, *operands)
            else:
                site = Site(self.code, node.outputs[0], functools.partial(self._busy, node))
                results = [RULES[node.name](site, *operands, **node.params)]
            self._values.update((x, self._settled(x, result)) for x, result in zip(node.outputs, results, strict=True))
        return [self._values[x] for x in block.results]

    def _settled(self, x: Var, value: Array) -> Array:
        """In the form that suits its readers."""
        if isinstance(value, Formula) and value.depth:
            return in_memory(self.code, value) if x.uses > 1 or value.depth > _DEEPEST_FORMULA else value
        if not x.fits_registers(self.code):
            return value
        return in_memory(self.code, value) if x.is_indexed else whole(self.code, value)

    def _busy(self, node: Node) -> frozenset[Storage]:
        return reads(*(self._values[x] for x in node.live if x in self._values))

    def _lives_in_memory(self, x: Var) -> bool:
        return x.is_indexed or not x.fits_registers(self.code)

    def _adopt(self, homes: Homes, node: Node, values: Sequence[Array | None]) -> None:
        """Give outputs that have no home the memory of their `values`, where nothing else needs it."""
        busy = {*self._busy(node), *(home.storage for home in homes.values())}
        for x, value in zip(node.outputs, values, strict=True):
            is_homeless = self._lives_in_memory(x) and x not in homes
            if is_homeless and isinstance(value, Stored) and is_spare(self.code, value, x.is_varying, busy):
                homes[x] = Stored(value.storage, x.shape)
                busy.add(value.storage)

    def _hand_over(self, homes: Homes, node: Node, values: Sequence[Array]) -> list[Value]:
        """Leave the large `values` in their homes, all as if at once. Return the registers of the others."""
        code, registers, pending = self.code, [], {}
        for x, value in zip(node.outputs, values, strict=True):
            if not self._lives_in_memory(x):
                registers += to_registers(code, whole(code, value), x.is_varying)
                continue
            home = homes.get(x) or homes.setdefault(x, empty(code, x.shape, x.dtype, x.is_varying))
            touch(code, home.storage)
            if not (isinstance(value, Stored) and value.storage is home.storage):
                pending[x] = value
        written = {homes[x].storage for x in pending}
        for x, value in pending.items():
            if written & (moves(value) | (reads(value) - {homes[x].storage})):
                write(code, copy := empty(code, x.shape, x.dtype, x.is_varying), value)
                pending[x] = copy
        for x, value in pending.items():
            write(code, homes[x], value)
        return registers

    def _received(self, homes: Homes, node: Node, registers: list[Value]) -> list[Array]:
        registers = list(registers)
        return [homes[x] if x in homes else from_registers(self.code, registers, x.shape) for x in node.outputs]

    def _scalar(self, x: Array) -> Value:
        return whole(self.code, x).item()

    def _while(self, node: Node, *init: Array) -> list[Array]:
        code, (test, body) = self.code, node.blocks
        homes: Homes = {}
        self._adopt(homes, node, init)
        going: list[Value] = []
        may_be_long = not code.loops or any(itertools.islice(all_nodes(body), _TIGHT_LOOP, None))

        def goes_on(registers: list[Value]) -> Value:
            self._values.update(zip(node.outputs, self._received(homes, node, registers), strict=True))
            flags = self._scalar(self.run(test)[0])
            going.append(flow.taking_part(flags) if flags.width > 1 else flags)
            return any_set(going[0]) & ~flow.is_stopped(code) if may_be_long else any_set(going[0])

        def turn(old: list[Value]) -> list[Value]:
            if going[0].width == 1:
                return self._hand_over(homes, node, self.run(body))
            with code.masked(going[0]):
                new = self._hand_over(homes, node, self.run(body))
            return [select(going[0], a, b) for a, b in zip(new, old, strict=True)]

        return self._received(homes, node, flow.loop(code, self._hand_over(homes, node, init), goes_on, turn))

    def _cond(self, node: Node, chooser: Array) -> list[Array]:
        index, last = self._scalar(chooser), len(node.blocks) - 1
        if index.known is not None:
            return self.run(node.blocks[index.known if 0 <= index.known < last else last])
        homes: Homes = {}
        for block in node.blocks:  # A branch that passes an array on should not have to copy it.
            self._adopt(homes, node, [self._values.get(x) for x in block.results])

        def take(block: Block) -> list[Value]:
            values = self.run(block)
            self._adopt(homes, node, values)
            return self._hand_over(homes, node, values)

        def from_branch(i: int) -> list[Value]:
            if i == last:
                return take(node.blocks[i])
            return flow.branch(equal(index, i), lambda: take(node.blocks[i]), lambda: from_branch(i + 1))

        return self._received(homes, node, from_branch(0) if index.width == 1 else self._in_turn(node, index, take))

    def _in_turn(self, node: Node, index: Value, take: Callable[[Block], list[Value]]) -> list[Value]:
        """Each branch that some lane wants, with the other lanes idle."""
        code, last = self.code, len(node.blocks) - 1
        small = [x for x in node.outputs if not self._lives_in_memory(x)]
        registers = [Value(code, "zeroinitializer", x.dtype, code.lanes) for x in small for _ in range(x.size)]
        for i, block in enumerate(node.blocks):
            flags = flow.taking_part(equal(index, i) if i < last else (index < 0) | (index >= last))

            def merged(block: Block = block, flags: Value = flags, old: list[Value] = registers) -> list[Value]:
                with code.masked(flags):
                    return [select(flags, a, b) for a, b in zip(take(block), old, strict=True)]

            registers = flow.branch(any_set(flags), merged, registers.copy)
        return registers
