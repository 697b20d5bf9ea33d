"""A user's module of helpers, with other styles of import."""

from math import exp as e_to

import numpy
from numpy import array, sin, zeros

SCALE = 2.5


def rate(x):
    return SCALE * e_to(-x * x)


def rotated(y):
    out = zeros(len(y))
    out[:-1], out[-1] = sin(y[1:]), numpy.cos(y[0])
    return out + array([1, 2, 3, 4])
