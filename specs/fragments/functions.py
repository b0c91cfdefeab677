"""Elementwise functions that are made of the language's own."""


@fragment
def tanh(x):
    """A series near 0, where the closed form cancels."""
    square = x * x
    return where(square < 0.01, x * (1 + square * (square * (2 / 15) - 1 / 3)), 2 * sigmoid(2 * x) - 1)
