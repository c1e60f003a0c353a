"""Turns a model into a small graph of standard ONNX operations, by way of TensorFlow."""

import json
from typing import Any

import keras
import numpy as np

from keras_vit.backend import Tensor, standing_in

OPSET = 20  # The first with a GELU.
FEATURES = "features"  # The name of the tensor that the head reads.


def build(model: keras.Model, outputs: list[str]) -> Any:
    """Returns the graph with these `outputs`. The other keys of the model's dict name tensors."""
    import tensorflow as tf
    import tf2onnx
    from onnx import numpy_helper

    # The converter copies its graph dozens of times, so the dense kernels are traced as inputs,
    # and become initializers afterwards.
    dense_kernels = (w for w in model.weights if w.name == "kernel" and len(w.shape) == 2)
    kernels = {f"kernel_{index}": kernel for index, kernel in enumerate(dense_kernels)}

    def serve(images: Tensor, *values: Tensor) -> dict[str, Tensor]:
        state = list(zip(kernels.values(), values, strict=True))
        with keras.StatelessScope(state), standing_in(_placeholder):
            return model(images, training=False)

    signature = [tf.TensorSpec(model.input_shape, tf.float32, "images")]
    signature += [tf.TensorSpec(kernel.shape, tf.float32, name) for name, kernel in kernels.items()]
    converted, _ = tf2onnx.convert.from_function(
        tf.function(serve, autograph=False),
        signature,
        opset=18,  # tf2onnx's latest. The operations that it writes are the same in 20.
        custom_op_handlers={"PyFuncStateless": (_as_operation, []), "Erfc": (_erfc, [])},
    )
    graph = converted.graph
    for value in [value for value in graph.input if value.name in kernels]:
        graph.initializer.append(numpy_helper.from_array(kernels[value.name].numpy(), value.name))
        graph.input.remove(value)
    for value in [value for value in graph.output if value.name not in outputs]:
        graph.output.remove(value)
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    [standard] = (entry for entry in converted.opset_import if not entry.domain)
    standard.version, converted.ir_version = OPSET, 9
    return converted


def _placeholder(name: str, *inputs: Tensor, **attributes: Any) -> Tensor:
    """Adds a node that TensorFlow never runs, and that carries an operation to the converter."""
    import tensorflow as tf

    tensors = [tf.convert_to_tensor(x) for x in inputs]
    token = json.dumps([name, attributes])
    [output] = tf.raw_ops.PyFuncStateless(input=tensors, token=token, Tout=[tf.float32], name=name)
    return tf.ensure_shape(output, inputs[0].shape)


def _as_operation(graph: Any, node: Any, *_: Any, **__: Any) -> None:
    node.type, attributes = json.loads(node.get_attr_str("token"))
    node.attr.clear()
    for name, value in attributes.items():
        node.set_attr(name, value)


def _erfc(graph: Any, node: Any, *_: Any, **__: Any) -> None:
    """Keras's own GELU needs `erfc(x)`, which is `1 - erf(x)`."""
    one = graph.make_const(f"{node.name}/one", np.ones((), "float32"))
    erf = graph.make_node("Erf", [node.input[0]], name=f"{node.name}/erf")
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])
