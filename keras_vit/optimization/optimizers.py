"""AdamW and momentum SGD as the paper's code applies them.

Keras's own have no rate for each layer and forget their weight-decay mask when saved. With
accumulation they count and average micro-batches, and under `tf.distribute` they clip each
replica's gradient and cannot accumulate. Its SGD also keeps past rates inside the momentum, so
it follows a schedule late. So these have their own `apply`.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, Self

import keras
from keras import ops

from keras_vit.backend import Tensor, as_dense, replicas, runs_eagerly, updates
from keras_vit.config import Place, checks, place_of, register


@dataclasses.dataclass(eq=False)
class _Part:
    """One of the model's weights, and what the optimiser keeps for it."""

    weight: keras.Variable
    scale: float
    decay: float
    slots: list[keras.Variable]
    average: keras.Variable | None
    total: keras.Variable | None


Changes = list[tuple[keras.Variable, Tensor]]
Rows = list[tuple[_Part, Tensor]]  # Each with its gradient.


class LayerwiseOptimizer(keras.optimizers.Optimizer):
    """`θ ← θ − rate·scale·(direction + weight_decay·θ)`, where a subclass gives the direction."""

    def __init__(
        self,
        learning_rate: Any,
        *,
        weight_decay: float = 0.0,
        layer_decay: float = 1.0,
        head_rate: float = 1.0,
        clip_norm: float | None = None,
        accumulation: int = 1,
        averaging: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate=learning_rate, name=name)
        self.weight_decay = checks.number("weight_decay", weight_decay, 0)
        self.layer_decay = checks.positive("layer_decay", layer_decay, 1)
        self.head_rate = checks.positive("head_rate", head_rate)
        self.clip_norm = None if clip_norm is None else checks.positive("clip_norm", clip_norm)
        self.accumulation = checks.integer("accumulation", accumulation)
        self.averaging = None if averaging is None else checks.rate("averaging", averaging)
        self._without_decay: tuple[str, ...] = ()  # Patterns of the weights' names or paths.

    def exclude_from_weight_decay(
        self,
        var_list: Sequence[keras.Variable] | None = None,
        var_names: Sequence[str] | None = None,
    ) -> None:
        """As Keras's. A name may also match a weight's path, and the choice is saved."""
        super().exclude_from_weight_decay(var_list, var_names)  # Refuses once it is too late.
        paths = (f"^{re.escape(variable.path)}$" for variable in var_list or ())
        self._without_decay = (*paths, *(var_names or ()))

    def _decay_of(self, weight: keras.Variable) -> float:
        for pattern in self._without_decay:
            if re.search(pattern, weight.name) or re.search(pattern, weight.path):
                return 0.0
        return self.weight_decay if weight.path.endswith("kernel") else 0.0

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        scales = rate_scales(variables, self.layer_decay, self.head_rate)
        add = self.add_variable_from_reference
        self._parts = [
            _Part(
                weight,
                scale,
                self._decay_of(weight),
                [add(weight, name) for name in self._slot_names(weight)],
                add(weight, "average") if self.averaging else None,
                None,
            )
            for weight, scale in zip(variables, scales, strict=True)
        ]
        if self.accumulation > 1:
            # "int" is int64 on TensorFlow, which would keep an int32 variable off the GPU.
            self._pending = self.add_variable((), dtype="int", name="pending")
            for part in self._parts:
                part.total = add(part.weight, "total")

    @property
    def averages(self) -> list[keras.Variable]:
        """The average of each weight, if they are averaged."""
        return [part.average for part in self._parts if part.average is not None]

    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        if trainable_variables is not None:
            self.build(trainable_variables)
        known = {id(part.weight): part for part in self._parts}
        keys = list(known if trainable_variables is None else map(id, trainable_variables))
        if not known.keys() >= set(keys):
            raise ValueError("The trainable weights have changed. Call `compile()` again.")
        given = [(known[key], g) for key, g in zip(keys, grads, strict=True) if g is not None]
        if not given:
            raise ValueError("The loss has no gradient for any trainable weight.")
        parts = [part for part, _ in given]
        gradients = replicas.summed([as_dense(gradient) for _, gradient in given])

        if self.accumulation == 1:
            changes, count = self._changes(parts, gradients), 1
        else:
            changes, count = self._accumulated(parts, gradients)
        for variable, value in changes:
            variable.assign(value)
        for weight in (part.weight for part in parts if part.weight.constraint):
            weight.assign(weight.constraint(weight))
        self.iterations.assign_add(count)

    def _accumulated(self, parts: list[_Part], gradients: list[Tensor]) -> tuple[Changes, Tensor]:
        totals = [
            ops.add(part.total, gradient / self.accumulation)
            for part, gradient in zip(parts, gradients, strict=True)
        ]
        pending = ops.mod(self._pending + 1, self.accumulation)
        is_due = ops.equal(pending, 0)
        if runs_eagerly():
            changes = self._changes(parts, totals) if is_due else []
        else:  # Values pass through the condition, since a variable cannot be set inside one.
            state = [v for p in parts for v in (*p.slots, p.weight, p.average) if v is not None]
            values = ops.cond(
                is_due,
                lambda: [value for _, value in self._changes(parts, totals)],
                lambda: [ops.convert_to_tensor(variable) for variable in state],
            )
            changes = list(zip(state, values, strict=True))
        for part, total in zip(parts, totals, strict=True):
            changes.append((part.total, ops.where(is_due, 0.0, total)))
        return [*changes, (self._pending, pending)], ops.cast(is_due, self.iterations.dtype)

    def _changes(self, parts: list[_Part], gradients: list[Tensor]) -> Changes:
        """Returns what one update gives each part's slots, its weight and its average."""
        step, rate = ops.cast(self.iterations, "float32") + 1, self._rate()
        excess, changes = self._excess(gradients), Changes()
        left = self._in_place(list(zip(parts, gradients, strict=True)), step, rate, excess)
        waiting = {part for part, _ in left}
        for part in parts:
            if part not in waiting:
                changes += self._averaged(part, part.weight, step)
        for part, gradient in left:
            gradient = gradient if excess is None else gradient / excess
            direction, *slots = self._direction(gradient, step, *(s.value for s in part.slots))
            weight = ops.convert_to_tensor(part.weight)
            if part.decay:
                direction = direction + part.decay * weight
            weight = weight - rate * part.scale * direction
            changes += [*zip(part.slots, slots, strict=True), (part.weight, weight)]
            changes += self._averaged(part, weight, step)
        return changes

    def _in_place(self, rows: Rows, step: Tensor, rate: Tensor, excess: Tensor | None) -> Rows:
        """Updates the parts that the backend has a kernel for, and returns the others."""
        return rows

    def _excess(self, gradients: list[Tensor]) -> Tensor | None:
        """Returns what clipping divides the gradients by."""
        if not self.clip_norm:
            return None
        return ops.maximum(updates.global_norm(gradients) / self.clip_norm, 1.0)

    def _averaged(self, part: _Part, weight: Tensor, step: Tensor) -> Changes:
        if part.average is None or not self.averaging:
            return []
        share = (1 - self.averaging) / _one_minus_power(self.averaging, step)
        return [(part.average, part.average + share * ops.subtract(weight, part.average))]

    def _rate(self) -> Tensor:
        """Returns the learning rate of the next update."""
        return ops.cast(super().learning_rate, "float32")

    def _slot_names(self, weight: keras.Variable) -> tuple[str, ...]:
        """Names what is kept for a weight from one update to the next."""
        raise NotImplementedError

    def _direction(self, gradient: Tensor, step: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        """Returns the direction to move a weight against, and then its slots' new values."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        own = ("weight_decay", "layer_decay", "head_rate", "clip_norm", "accumulation", "averaging")
        config = {name: getattr(self, name) for name in ("name", *own)}
        if self._without_decay:
            config["without_decay"] = list(self._without_decay)
        return config | {"learning_rate": super().get_config()["learning_rate"]}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        patterns = config.pop("without_decay", None)
        optimizer = super().from_config(config, custom_objects)
        optimizer.exclude_from_weight_decay(var_names=patterns)
        return optimizer


@register
class AdamW(LayerwiseOptimizer):
    """Adam with β₁ = 0.9 and ε = 1e-8.

    Args:
        learning_rate: A number or a Keras schedule.
        beta_2: The momentum of the squared gradients.
        weight_decay: Decoupled weight decay, on kernels only. It is multiplied by the rate.
        layer_decay: Each block's rate is this times the rate of the block above.
        head_rate: The rate of the head and of LoRA adapters, as a multiple of `learning_rate`.
        clip_norm: The limit on the global norm of an update's gradients.
        accumulation: Batches whose mean gradient makes one update. `iterations`, the
            schedule, clipping and averaging all count updates.
        averaging: The momentum of a Polyak average of the weights, kept in `averages`. It
            is corrected for its start, as Adam's moments are.
        name: The optimiser's name.

    Example:
        >>> AdamW(1e-4, weight_decay=0.05, layer_decay=0.75).layer_decay
        0.75
    """

    def __init__(
        self,
        learning_rate: Any,
        *,
        beta_2: float = 0.999,
        weight_decay: float = 0.0,
        layer_decay: float = 1.0,
        head_rate: float = 1.0,
        clip_norm: float | None = None,
        accumulation: int = 1,
        averaging: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            learning_rate,
            weight_decay=weight_decay,
            layer_decay=layer_decay,
            head_rate=head_rate,
            clip_norm=clip_norm,
            accumulation=accumulation,
            averaging=averaging,
            name=name,
        )
        self.beta_2 = checks.rate("beta_2", checks.positive("beta_2", beta_2))

    def _slot_names(self, weight: keras.Variable) -> tuple[str, ...]:
        return "momentum", "velocity"

    def _direction(self, gradient: Tensor, step: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        mean = 0.9 * slots[0] + 0.1 * gradient
        square = self.beta_2 * slots[1] + (1 - self.beta_2) * gradient * gradient
        # The corrections are applied to scalars, which saves two passes over the weights.
        root = ops.sqrt(_one_minus_power(self.beta_2, step))
        direction = mean / (ops.sqrt(square) + 1e-8 * root) * (root / _one_minus_power(0.9, step))
        return direction, mean, square

    def _in_place(self, rows: Rows, step: Tensor, rate: Tensor, excess: Tensor | None) -> Rows:
        kernel = updates.adamw(rows[0][1], in_condition=self.accumulation > 1)
        if kernel is None:
            return rows
        groups = collections.defaultdict(list)
        for part, gradient in rows:
            if len(part.slots) == 2:  # A subclass may treat some weights otherwise.
                groups[part.scale, part.decay].append((part.weight, gradient, *part.slots))
        for (scale, decay), group in groups.items():
            kernel(group, step, rate * scale, decay, excess, self.beta_2)
        return [(part, gradient) for part, gradient in rows if len(part.slots) != 2]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"beta_2": self.beta_2}


@register
class MomentumSGD(LayerwiseOptimizer):
    """SGD with momentum 0.9. It takes the arguments of `AdamW`, but for `beta_2`.

    Example:
        >>> MomentumSGD(0.01, clip_norm=1.0, averaging=0.9999).averaging
        0.9999
    """

    def _slot_names(self, weight: keras.Variable) -> tuple[str, ...]:
        return ("momentum",)

    def _direction(self, gradient: Tensor, step: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        momentum = 0.9 * slots[0] + gradient
        return momentum, momentum


@register
class SharedLossScale(keras.optimizers.LossScaleOptimizer):
    """Skips a step that overflows on any TensorFlow replica. Keras looks at the first alone."""

    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        dense = [g if g is None else as_dense(g) for g in grads]
        [taint] = replicas.summed([sum(ops.sum(0 * g) for g in dense if g is not None)])
        super().apply([g if g is None else g + taint for g in dense], trainable_variables)


def lasting_state(
    optimizer: LayerwiseOptimizer,
) -> Iterator[tuple[keras.Variable, str, keras.Variable]]:
    """Yields each weight with what is kept for it between updates, and what that is called."""
    for part in optimizer._parts:
        for name, slot in zip(optimizer._slot_names(part.weight), part.slots, strict=True):
            yield part.weight, name, slot
        if part.average is not None:
            yield part.weight, "average", part.average


def rate_scales(
    weights: Sequence[keras.Variable], layer_decay: float, head_rate: float
) -> list[float]:
    """Returns each weight's share of the learning rate, from its place in the model."""
    places = [place_of(weight) for weight in weights]
    top = max((place.depth for place in places if place.role in ("block", "adapter")), default=0)

    def scale(place: Place) -> float:
        if place.role in ("head", "adapter"):
            return head_rate
        return layer_decay ** (top + 1 - place.depth) if top and place.role != "norm" else 1.0

    return [scale(place) for place in places]


def _one_minus_power(base: float, step: Tensor) -> Tensor:
    """`1 - base**step`, which in float32 would otherwise lose most of its digits."""
    return -ops.expm1(step * math.log(base))
