"""Random functions of a time and 4 states, as a user of NumPy might write them."""

import math
import random

import numpy as np


class Writer:
    """It has three scalars and three vectors, which may be views of one another."""

    def __init__(self, seed):
        self.random, self.lines, self.forks = random.Random(seed), [], 0

    def pick(self, *forms, depth=0):
        """The fields of a form name what fills them: a scalar, a vector, its variable, a condition, an integer."""
        fillers = {"s": self.scalar, "v": self.vector, "c": self.condition, "k": self.integer}
        fillers |= {"a": lambda _: self.random.choice("abc"), "x": lambda _: self.random.choice("pqr")}
        fillers |= {"i": lambda _: self.random.randrange(-4, 4), "n": lambda _: self.random.choice([0, 2, 0.5, -1.3])}
        first, *others = self.random.choice(forms).split("$")
        return first + "".join(f"{fillers[part[0]](depth + 1)}{part[1:]}" for part in others)

    def scalar(self, depth):
        leaves = "t", "$x", "$a[$i]", "y[$i]", "($n)"
        forms = "($s + $s)", "($s * $s)", "($s - $s)", "math.sin($s)", "np.tanh($s)", "max($s, t / 3)", "float($s)"
        forms += "$v.sum()", "np.dot($v, $v)", "sum($v)", "$s / (2 + np.cos($s))", "min($v)", "abs($s + t)"
        forms += "$k", "$k / 3", "2 ** -($k % 3)", "$v[$k % 4]", "(0.5, 1, -2)[$k % 3]", "min(1, np.sqrt(y[$i] + t))"
        return self.pick(*leaves, *forms * (depth < 3), depth=depth)

    def vector(self, depth):
        leaves = "$a", "$a", "y", "$a[::-1]", "WEIGHTS"
        forms = "($v + $v)", "($s * $v)", "np.sin($v)", "np.roll($v, $i)", "np.array([$s, $s, 1.0, $s])", "(A @ $v)"
        forms += "np.where($v > t / 5, $v, $s)", "np.concatenate([$v[2:], $v[:2]])", "$v[[2, 0, 0, 1]]", "$v.copy()"
        forms += "$v.reshape(2, 2).T.ravel()", "np.zeros(4)", "np.cumsum($v)", "np.clip($v, -0.9, 1.1)"
        return self.pick(*leaves, *forms * (depth < 3), depth=depth)

    def integer(self, depth):
        leaves = "int(t)", "math.floor(2 * t - 3)", "round(t / 2)", "$i"
        forms = "($k + $k)", "($k * $k)", "($k // 2)", "(-$k % 3)", "max($k, 1)", "abs($k)", "($k > 1)"
        return "(" + self.pick(*leaves, *forms * (depth < 3), depth=depth) + ")"

    def condition(self, depth):
        self.forks += 1
        forms = "t < 2", "t >= 2", "1 < t <= 3", "y[$i] > 0", "$s > y[$i] and t > 1", "not $s < t", "$k == 1"
        return self.pick(*forms, "abs(t - 2) < 0.7", "$k in (0, 2)", "2 * t - 1 > 2", depth=2)

    def statement(self, indent):
        forms = "$x = $s", "$x += $s", "$a = $v + 0", "$a = $a", "$a = $a[::-1]", "$a[$i] = $s", "$a[$i] += $s"
        forms += "$a[1:3] = $s", "$a[:2] += $v[2:]", "$a *= np.cos($v)", "$a.reshape(2, 2)[1] -= $s", "$a[:] = $v"
        forms += "m = y > 0.3; $a[m] = np.cos($v)[m]", "$a[$a > 1.05] = 1", "w = $a[::2]; w += $s", "$a[[0, 3]] = $s"
        forms += "np.add($v, $s, $a)", "np.sin($v, out=$a)", "np.clip($v, -1, 1, $a)", "np.cumsum($v, out=$a)"
        forms += "np.multiply($a, $s, out=$a, where=y > 0)", "$a[$k % 4] += $s", "$a.reshape(2, 2)[$k % 2][0] = $s"
        forms += "w = $a.reshape(2, 2).T; $a[$i] = $s; $x = w[0, 1]", "np.negative($a[2:], $a[:2])"
        kind = self.random.random()
        if kind < 0.25 and self.forks < 3:
            self.block(self.pick("if $c:"), indent)
            if kind < 0.05:
                self.lines.append(" " * (indent + 1) + self.pick("return $v"))
            elif kind < 0.15:
                self.block("else:", indent)
        elif kind > 0.93:
            self.lines.append(" " * indent + self.pick("for i in range(1, 4): $a[i] += np.sin($a[i - 1])"))
        else:
            self.lines.append(" " * indent + self.pick(*forms))

    def block(self, head, indent):
        self.lines.append(" " * indent + head)
        for _ in range(self.random.randint(1, 3)):
            self.statement(indent + 1)


def program(seed, statements=10):
    writer, matrix = Writer(seed), np.random.default_rng(seed).uniform(-1, 1, (4, 4))
    writer.lines += ["def field(t, y):", " a, b, c, p, q, r = y.copy(), np.zeros(4), WEIGHTS * t, t, y[0], 0.5"]
    for _ in range(statements):
        writer.statement(1)
    writer.lines.append(" return a + b - c + p * q + r")
    scope = {"np": np, "math": math, "A": matrix, "WEIGHTS": matrix[0]}
    exec("\n".join(writer.lines), scope)
    return scope["field"]
