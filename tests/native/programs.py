"""Random programs with control flow. They compute in integers, so that every back end must agree exactly."""

import random

import jax.numpy as jnp
import numpy as np
from jax import lax

SHAPES = [
    (),
    (),
    (2,),
    (3,),
    (6,),
    (9,),
    (37,),
    (150,),
    (2, 3),
    (5, 7),
    (7, 5),
    (12, 12),
    (40, 4),
    (3, 2, 5),
    (4, 9, 6),
]


class Program:
    """The same seed gives the same operations each time that it is traced."""

    def __init__(self, seed, values, depth):
        self.random, self.values, self.depth = random.Random(seed), list(values), depth

    def extended(self, count):
        simple = [
            self.arithmetic,
            self.arithmetic,
            self.view,
            self.join,
            self.read,
            self.write,
            self.write,
            self.reduce,
        ]
        simple += [self.product, self.gather, self.scatter]
        for _ in range(count):
            self.values += self.random.choice(simple + [self.branch, self.loop, self.scan] * (self.depth > 0))()
        return self

    def any(self, ndim=0):
        """Most often a recent one."""
        suitable = [x for x in self.values if x.ndim >= ndim]
        return self.random.choice(suitable[-4:] if self.random.random() < 0.6 else suitable)

    def shaped(self, shape):
        shape = tuple(shape)
        same = [x for x in self.values if x.shape == shape]
        if same and self.random.random() < 0.8:
            return self.random.choice(same[-3:])
        return jnp.resize(self.any(), shape) if self.random.random() < 0.7 else jnp.full(shape, self.shaped(()))

    def index(self, size):
        """It may be out of range."""
        return self.random.randrange(size) if self.random.random() < 0.2 else self.shaped(()) % (size + 4) - 2

    def arithmetic(self):
        x = self.any()
        y = self.shaped(self.random.choice([x.shape, x.shape, x.shape[1:], ()]))
        floats = lambda x, y: (jnp.float64(x % 64) * jnp.float64(y % 64) / 4).astype(int)  # noqa: E731
        choose = lambda x, y: jnp.where(x % 3 == 0, y, x + 1)  # noqa: E731
        return [
            self.random.choice([jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.bitwise_xor, floats, choose])(
                x, y
            )
        ]

    def view(self):
        x = self.any(1)
        return [self.random.choice([jnp.transpose, jnp.flip, jnp.ravel, lambda x: x[::2], lambda x: x[-1]])(x)]

    def join(self):
        x = self.any(1)
        if x.size > 400:
            return [jnp.roll(x, 1, -1)]
        return [jnp.concatenate([self.shaped(x.shape[1:])[None], x]), jnp.pad(x, (0, 1))][self.random.randrange(2) :][
            :1
        ]

    def _window(self, x):
        return [self.random.choice([1, 1, size, size, (size + 1) // 2]) for size in x.shape], list(
            map(self.index, x.shape)
        )

    def read(self):
        sizes, starts = self._window(x := self.any(1))
        return [lax.dynamic_slice(x, list(map(jnp.int64, starts)), sizes).squeeze()]

    def write(self):
        sizes, starts = self._window(x := self.any(1))
        return [lax.dynamic_update_slice(x, self.shaped(sizes), list(map(jnp.int64, starts)))]

    def _places(self, x):
        return self.shaped(self.random.choice([(2,), (9,)])) % (len(x) + 2) - 1

    def gather(self):
        x = self.any(1)
        return [x.at[self._places(x)].get(mode=self.random.choice(["clip", "fill"]), fill_value=7)]

    def scatter(self):
        places = self._places(x := self.any(1))
        return [x.at[places].add(self.shaped((len(places), *x.shape[1:])), mode=self.random.choice(["clip", "drop"]))]

    def reduce(self):
        x = self.any(1)
        return [self.random.choice([jnp.sum, jnp.max, jnp.argmin])(x, self.random.choice([None, *range(x.ndim)]))]

    def product(self):
        x = self.any(1)
        axis = self.random.randrange(x.ndim)
        return [jnp.tensordot(x, self.shaped((x.shape[axis], *self.random.choice([(), (3,)]))), (axis, 0))]

    def _inner(self, like):
        """A function of further values, which gives new values of these shapes."""
        seed = self.random.random()

        def inner(*own):
            program = Program(seed, [*self.values, *own], self.depth - 1).extended(4)
            return [program.shaped(x.shape) for x in like]

        return inner

    def _some(self):
        first = self.any()
        return [first, self.shaped(first.shape), self.any()][: self.random.randint(1, 3)]

    def branch(self):
        operands, count = self._some(), self.random.randint(2, 3)
        return lax.switch(self.index(count), [self._inner(operands) for _ in range(count)], *operands)

    def loop(self):
        carry, turns = self._some(), self.index(4)
        body = self._inner(carry)
        return lax.while_loop(lambda x: x[0] < turns, lambda x: [x[0] + 1, *body(*x)], [jnp.int64(0), *carry])[1:]

    def scan(self):
        carry, rows = self._some(), self.any(1)[:12]
        body = self._inner([*carry, rows[0]])

        def turn(carry, row):
            *carry, found = body(row, *carry)
            return carry, found

        carry, found = lax.scan(turn, carry, rows, reverse=self.random.random() < 0.5)
        return [*carry, found]


def program(seed):
    """A function, and operands for 11 members."""
    shapes = [(), (7,), *random.Random(seed).sample(SHAPES, 3)]
    operands = [np.random.default_rng(seed).integers(-99, 99, (11, *shape)) for shape in shapes]
    return lambda *values: Program(seed, values, 2).extended(10).values[len(values) + 3 :: 2], operands
