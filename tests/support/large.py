"""Models of any number of nodes, in the shapes that are hard on a compiler."""

import numpy as np

from . import floats, i64
from .graphs import make_model, node

X = floats(4, 4)
_CONSTANTS = {"w": np.eye(4, dtype="f4"), "zero": i64([0]), "end": i64([4]), "axis": i64([1])}


def _chain(count, *steps):
    nodes = [
        node(operator, operands.format(f"v{i}"), f"v{i + 1}", **attributes)
        for i in range(count)
        for operator, operands, attributes in [steps[i % len(steps)]]
    ]
    return make_model(nodes, {"v0": X}, f"v{count}", _CONSTANTS)


def elementwise(count):
    return _chain(count, ("Neg", "{}", {}), ("Max", "{} v0", {}))


def products(count):
    return _chain(count, ("MatMul", "{} w", {}), ("Transpose", "{}", {}))


def views(count):
    return _chain(count, ("Slice", "{} zero end axis", {}), ("Transpose", "{}", {}))


def transposes(count):
    return _chain(count, *[("Transpose", "{}", {})] * (count - 1), ("Neg", "{}", {}))


def wide(count):
    nodes = [node("Add", f"v0 c{i}", f"p{i}") for i in range(count - 1)]
    nodes.append(node("Concat", " ".join(f"p{i}" for i in range(count - 1)), "y", axis=0))
    return make_model(nodes, {"v0": X}, "y", {f"c{i}": np.float32(i) for i in range(count - 1)})


KINDS = elementwise, products, views, transposes, wide
