"""Arithmetic, which blocks nothing by itself but can be part of a function that saturates."""

from alma.gradients.rules.rule import Rule

RULES = [
    Rule(("add", "radd", "sub", "rsub", "mul", "rmul", "neg"), curve="plain"),
    Rule(("pow", "square", "sqrt", "expm1", "log", "log1p"), curve="plain"),
    Rule(("reciprocal", "rdiv", "rtruediv", "rsqrt"), curve="inverting"),
]
