"""Branches and loops over values in registers."""

from collections.abc import Callable

from .code import Code
from .values import BOOL, I64, Value, any_set, constant, widened

Values = list[Value]


def _leave(code: Code, values: Values, label: str) -> list[str]:
    texts = [x.text for x in values]
    code.do(f"br label %{label}")
    return [f"[{text}, %{code.block}]" for text in texts]


def branch(flag: Value, on_true: Callable[[], Values], on_false: Callable[[], Values]) -> Values:
    """Both sides give values of the same widths."""
    if flag.known is not None:
        return on_true() if flag.known else on_false()
    code, incoming = flag.code, []
    labels, done = [code.name(), code.name()], code.name()
    code.do(f"br {flag.typed}, label %{labels[0]}, label %{labels[1]}")
    for label, side in zip(labels, (on_true, on_false), strict=True):
        with code.scope():
            code.begin(label)
            values = side()
            incoming.append(_leave(code, values, done))
    code.begin(done)
    phis = zip(values, *incoming, strict=True)
    return [Value(code, code.phi(f"{x.type} {a}, {b}"), x.dtype, x.width) for x, a, b in phis]


def loop(code: Code, init: Values, test: Callable[[Values], Value], body: Callable[[Values], Values]) -> Values:
    """The values keep the widths of `init`."""
    head, inside, done = code.name(), code.name(), code.name()
    entering = _leave(code, init, head)
    with code.repeated():
        code.begin(head)
        first = len(code.lines)
        values = [Value(code, code.phi(x.type), x.dtype, x.width) for x in init]
        going = test(values)
        code.do(f"br {going.typed}, label %{inside}, label %{done}")
        with code.scope():
            code.begin(inside)
            again = _leave(code, [widened(x, old.width) for x, old in zip(body(values), init, strict=True)], head)
    for i, (a, b) in enumerate(zip(entering, again, strict=True)):
        code.lines[first + i] += f" {a}, {b}"
    code.begin(done)
    return values


def is_stopped(code: Code) -> Value:
    """Whether Ctrl-C has ended this launch. Its results are then dropped, so a loop may end at any turn."""
    flag = code.define("load atomic i8, ptr %stop monotonic, align 1")
    return Value(code, code.define(f"icmp ne i8 {flag}, 0"), BOOL)


def counted(code: Code, count: int, step: int, init: Values, body: Callable[[Value, Values], Values]) -> Values:
    """Fold `body` over `count` multiples of `step`."""
    start = [constant(code, I64, 0), *init]
    return loop(code, start, lambda x: x[0] < count * step, lambda x: [x[0] + step, *body(x[0], x[1:])])[1:]


def taking_part(flags: Value) -> Value:
    """`flags`, in the lanes that take part."""
    mask = flags.code.mask
    return flags if mask is None else flags & mask.flags


def any_lane(flags: Value) -> Value:
    return flags if flags.width == 1 else any_set(taking_part(flags))
