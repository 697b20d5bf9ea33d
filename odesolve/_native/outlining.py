"""Moving the loops over arrays out of a long function.

LLVM's time to allocate registers and to rewrite loops grows with the square of a function's length. And most such loops
recur, in each stage and layer, with only other arrays. So each becomes a function, and equal ones become one.
"""

import re

from .code import Code

_FEWEST_LOOPS = 64  # A function with fewer compiles quickly, and is spared the calls.
_NAME = re.compile(r"%[\w.]+|^v\d+(?=:)", re.MULTILINE)
_DEFINED = re.compile(r"^(?:%([\w.]+) =|(v\d+):)", re.MULTILINE)
_TYPE = r"(ptr|i\d+|float|double|<\d+ x \w+>)"
_TYPE_BEFORE, _FIRST_TYPE = re.compile(rf"[ (]{_TYPE} $"), re.compile(rf"= (?!call)[a-z ]*? {_TYPE} ")


def _type_of(text: str, place: int) -> str | None:
    """Of the operand that begins at this `place`. Unless it stands before it, it is the instruction's own."""
    line = text[text.rfind("\n", 0, place) + 1 : place]
    found = _TYPE_BEFORE.search(line) or _FIRST_TYPE.search(line)
    return found and found[1]


def _call(code: Code, text: str, before: str, after: str) -> str | None:
    """A call that does what the `text` of a loop does, between the blocks `before` and `after` it."""
    own, names = {x or label for x, label in _DEFINED.findall(text)}, {before: "start", after: "end"}
    operands: list[tuple[str | None, str, str]] = []

    def renamed(match: re.Match[str]) -> str:
        if (name := match[0].lstrip("%")) not in names:
            names[name] = f"n{len(names)}"
            if name not in own:
                operands.append((_type_of(text, match.start()), name, names[name]))
        return "%" * (match[0][0] == "%") + names[name]

    body = _NAME.sub(renamed, text)
    if not all(kind for kind, _, _ in operands):
        return None
    rest = f"({', '.join(f'{kind} %{new}' for kind, _, new in operands)}) #0 {{\nstart:\n{body}\nend:\nret void }}"
    if rest not in code.outlined:
        code.outlined[rest] = name = f"@loop.{code.name()}"
        code.functions[name] = f"define internal fastcc void {name}{rest}"
    return f"call fastcc void {code.outlined[rest]}({', '.join(f'{kind} %{old}' for kind, old, _ in operands)})"


def outline(code: Code) -> None:
    """Once all is emitted and the scratch is laid out."""
    if len(code.array_loops) < _FEWEST_LOOPS:
        return
    lines, last = list[str](), 0
    for start, end, before, after in code.array_loops:
        if (call := _call(code, "\n".join(code.lines[start:end]), before, after)) is not None:
            lines += [*code.lines[last:start], call, f"br label %{after}"]
            last = end
    code.lines = lines + code.lines[last:]
