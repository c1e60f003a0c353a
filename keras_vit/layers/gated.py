"""MLPs in which one projection gates another (arXiv 2002.05202)."""

from keras_vit.backend import Shape, Tensor, cheaply, linear
from keras_vit.config import ACTIVATIONS, MLPS
from keras_vit.layers.block import MLP
from keras_vit.layers.common import Grid, as_matrix, as_tokens, built_dense


class GatedMLP(MLP):
    """`project(activation(gate(x)) · expand(x))`"""

    activation: str | None = None  # In place of the settings' own.

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.gate = built_dense(self, "gate", (input_shape[-1], self.settings.mlp_dim), "outputs")

    def call(self, tokens: Tensor, grid: Grid = None, training: bool | None = None) -> Tensor:
        matrix, activation = as_matrix(tokens), self.activation or self.settings.activation
        gate = cheaply(ACTIVATIONS[activation], linear(self.gate, matrix), training=training)
        hidden = self.dropout(gate * linear(self.expand, matrix), training=training)
        return as_tokens(linear(self.project, hidden), like=tokens)


class SwiGLU(GatedMLP):
    """The gated MLP of the large DINO models."""

    activation = "silu"


MLPS.update(gated=GatedMLP, swiglu=SwiGLU)
