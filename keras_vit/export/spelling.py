"""Respells an ONNX graph, so that ONNX Runtime recognises LayerNorm and GELU and fuses them.

Each change is an identity, and the graph keeps to ONNX's standard operations.
"""

from typing import Any

import numpy as np


def respell(graph: Any) -> None:
    """Writes `a·a` as `a²`, `a·√½` as `a/√2` and `a·((1/b)·c)` as `a/b·c`, in place."""
    from onnx import helper, numpy_helper

    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return  # A stem's loop or branch may read any value, so none can be dropped.
    scalars = {t.name: numpy_helper.to_array(t) for t in graph.initializer if not t.dims}
    root_halves = {name for name, value in scalars.items() if value == np.float32(0.5**0.5)}
    inverses = {n.output[0]: n.input[0] for n in graph.node if n.op_type == "Reciprocal"}
    products = {n.output[0]: tuple(n.input) for n in graph.node if n.op_type == "Mul"}
    averaged = {node.input[0] for node in graph.node if node.op_type == "ReduceMean"}

    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "Mul":
            continue
        a, b = node.input
        if a == b and node.output[0] in averaged:
            node.op_type, node.input[1] = "Pow", "two"
        elif b in root_halves:
            node.op_type, node.input[1] = "Div", "root_two"
        elif b in products and products[b][0] in inverses:
            inverse, factor = products[b]
            node.input[:] = (quotient := f"{node.output[0]}/quotient"), factor
            graph.node.insert(index, helper.make_node("Div", [a, inverses[inverse]], [quotient]))
    for name, value in {"two": 2, "root_two": 2**0.5}.items():
        graph.initializer.append(numpy_helper.from_array(np.array(value, "float32"), name))
    _drop_unused(graph)


def _drop_unused(graph: Any) -> None:
    used = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if used.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            used.update(graph.node[index].input)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
