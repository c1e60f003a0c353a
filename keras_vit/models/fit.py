"""Keras's `fit`, `evaluate` and `predict`, made safe and exact on any number of devices."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import keras
import numpy as np

from keras_vit import migrations
from keras_vit.backend import graph_function, is_tf_dataset, replicas, skip_frozen_gradients, tf
from keras_vit.checkpoints import fine_tuning_rates
from keras_vit.config import headless
from keras_vit.data import TARGETS, Split, batched, pipeline
from keras_vit.images import as_array
from keras_vit.models import guards
from keras_vit.models.weights import qualify_h5_class
from keras_vit.optimization import Accuracy, AnnealedAdamW, ExactMatch, SharedLossScale, annealing
from keras_vit.tasks import Objectives, Task, task_of

_OUT_OF_MEMORY = ("RESOURCE_EXHAUSTED", "out of memory", "OOM when", "can't allocate memory")
_IS_UNUSED = "optimizer_is_unused"


# Keras rewrites the bases of a functional model, so a shared subclass would make all functional.
if TYPE_CHECKING:
    _Model: TypeAlias = Any
else:
    _Model = object


class FitMethods(_Model):
    """What every model here adds to Keras's loops. It goes before `keras.Model` in the bases.

    Several devices need batches that divide among them. Keras would fail on a short last batch,
    and cannot leave padding out of its loss and its metrics. So there the model's outputs are
    computed on padded batches, and the loss and the metrics on the real rows alone.
    """

    config: Any
    train_function: Any
    test_function: Any
    predict_function: Any
    _has_own_loss = False  # As a model for pre-training has, which needs no labels.
    _compile_error: str | None = None  # Why a loaded model's loss or metrics cannot be used.

    @property
    def _task(self) -> Task:
        return task_of(self.config)

    def _objectives(self, given: Objectives) -> Objectives:
        return self._task.objectives(self, given)

    def _default_optimizer(self) -> keras.Optimizer:
        return AnnealedAdamW(**fine_tuning_rates(self.config))

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """As Keras's `compile`, with defaults for fine-tuning.

        Args:
            optimizer: Defaults to AdamW at the rates that suit the checkpoint, faster in the
                head and slower in the lower blocks. It warms up and decays over each `fit`.
            loss: Defaults to softmax cross-entropy on integer or one-hot labels, or to the
                sigmoid one with `multi_label`. A loss given by name is applied to logits; a
                loss object needs `from_logits=True`. Keras's focal losses take class indices
                and masks too. Regression defaults to the squared error in standard deviations,
                and segmentation to cross-entropy plus Dice.
            loss_weights: As in Keras.
            metrics: Defaults to accuracy, to the mean absolute error, or to mean IoU and pixel
                accuracy, with any sample weights. Keras's classification metrics are given
                probabilities, and the labels in the form that each expects.
            weighted_metrics: Likewise, but with sample weights.
            *args: As in Keras.
            **kwargs: As in Keras.

        Example:
            >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=1)
            >>> model.compile(loss="sparse_categorical_crossentropy")
            >>> model.loss.get_config()["from_logits"]
            True
        """
        is_float16 = self.dtype_policy.name == "mixed_float16"
        scales_loss = is_float16 and kwargs.get("auto_scale_loss", True)
        with replicas.scope(self):
            given = Objectives(loss, metrics, weighted_metrics)
            loss, metrics, weighted_metrics = self._objectives(given)
            optimizer = keras.optimizers.get(optimizer) or self._default_optimizer()
            is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
            if scales_loss and replicas.strategy(self) and not is_scaled:
                optimizer = SharedLossScale(optimizer, name="loss_scale_optimizer")
            super().compile(
                optimizer, loss, loss_weights, metrics, weighted_metrics, *args, **kwargs
            )
        self._compile_error = None

    def get_compile_config(self) -> dict[str, Any]:
        """Marks an unused optimiser, whose state Keras would otherwise warn of as missing."""
        config = super().get_compile_config()
        return config | {_IS_UNUSED: True} if config and not self.optimizer.built else config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Compiles a loaded model. Keras declines to do so where `compile` is overridden."""
        if config:
            # JAX's default of `True` would start `torch.compile` on PyTorch.
            config = config | {"jit_compile": "auto"}
            is_unused = config.pop(_IS_UNUSED, False)
            former = migrations.former_classes(ExactMatch if self.config.multi_label else Accuracy)
            options = keras.saving.deserialize_keras_object(config, former)
            try:
                self.compile(**options)
            except ValueError as error:  # A file must open, even with what `compile` refuses.
                super().compile(**options)
                self._compile_error = str(error)
            if not is_unused:
                self.optimizer.build(self.trainable_variables)

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        super().save(filepath, *args, **kwargs)
        qualify_h5_class(self, filepath)

    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._checking() as checked:
            x, y = checked(x, y)
            return super().train_on_batch(self._task.adapt(self, x, y), y, *args, **kwargs)

    def test_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._checking() as checked:
            return super().test_on_batch(*checked(x, y), *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        with self._checking(has_labels=False) as checked:
            return super().predict_on_batch(checked(x)[0])

    def make_train_function(self, force: bool = False) -> Any:
        skip_frozen_gradients(self.weights)
        super().make_train_function(force)
        self.train_function = _keeping_weights(self, self.train_function)

    def make_test_function(self, force: bool = False) -> Any:
        super().make_test_function(force)
        self.test_function = _keeping_weights(self, self.test_function)

    def make_predict_function(self, force: bool = False) -> Any:
        super().make_predict_function(force)
        self.predict_function = _keeping_weights(self, self.predict_function)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As Keras's `fit`, but checks the images and the labels of every batch.

        A head without `class_names` takes those of the data, if it has as many.
        """
        names = list(inspect.signature(keras.Model.fit).parameters)[3:]  # After self, x and y.
        kwargs = dict(zip(names, args, strict=False), **kwargs)
        guards.check_trainable(self)
        guards.check_is_batches(x)
        self._adopt_class_names(x)
        pipeline.adopt_range(self, x)
        with self._checking() as checked:
            validation = kwargs.get("validation_data")
            if isinstance(validation, list | tuple):
                kwargs["validation_data"] = (*checked(*validation[:2]), *validation[2:])
            elif validation is not None:
                kwargs["validation_data"], _ = checked(validation)
            if kwargs.get("class_weight") and self._task.class_weight_advice:
                raise ValueError(self._task.class_weight_advice)
            x, y = checked(x, y)
            replicas.check_shareable(self, x, kwargs.get("batch_size"), kwargs)
            if is_tf_dataset(x):
                kwargs.setdefault("shuffle", False)  # Keras would warn that it cannot shuffle.
                if kwargs.get("class_weight") and len(keras.tree.flatten(x.element_spec)) == 3:
                    x = _with_class_weights(x, kwargs.pop("class_weight"))
            x = self._task.adapt(self, x, y)
            given = kwargs.pop("callbacks", None)
            with _explaining_memory(), annealing.over_one_fit(self, given) as callbacks:
                return super().fit(x, y, callbacks=callbacks, **kwargs)

    def _adopt_class_names(self, x: Any) -> None:
        """Other data can then be matched to the outputs by name, and not by position."""
        names = batched.class_names(x) or batched.class_names(getattr(x, "prepared_from", None))
        is_unnamed = not self.config.class_names and not self._task.gives_masks
        if names and is_unnamed and len(names) == self.config.num_classes:
            self.config = self.config.replace(class_names=names)

    @contextlib.contextmanager
    def _checking(self, has_labels: bool = True) -> Iterator[Any]:
        """Yields a function that checks `x` and `y`, and returns them as Keras is to get them."""
        pixel_checks = []

        def checked(x: Any, y: Any = None) -> tuple[Any, Any]:
            guards.check_is_batches(x)
            guards.check_prepared_range(x, self.config)
            if batched.is_watched(x):
                return x, y
            if has_labels:
                self._check_compiled()
                x, y = TARGETS[self.config.task].check_fit_data(self, x, batched.only_output(y))
            pixel_checks.append(batched.PixelCheck(self.config))
            return guards.checked_images(x, pixel_checks[-1]), y

        with batched.plain_errors():
            yield checked
        for pixels in pixel_checks:
            pixels.finish()

    def _check_compiled(self) -> None:
        if self._compile_error:
            raise ValueError(
                "The model was saved with a loss or a metric that misreads it. "
                f"{self._compile_error} "
                "To keep the optimiser's state, write `model.compile(model.optimizer, ...)`."
            )
        if self.compiled and self.loss is None and not self._has_own_loss and not self.num_classes:
            raise ValueError(
                "This model has no head to train. Attach one with "
                "`model.reconfigure(class_names=...)`, or pass a `loss` to `compile`."
            )

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        """As Keras's `evaluate`, but checks the images and the labels of every batch."""
        with self._checking() as checked:
            x, y = checked(x, y)
            if not replicas.is_spread(self) or not self.compiled:
                options = (batch_size, verbose, sample_weight, steps, callbacks, return_dict)
                return super().evaluate(x, y, *options, **kwargs)
            batches, steps = _batches((x, y, sample_weight), batch_size, steps)
            logs = self._evaluate_padded(batches, self._callback_list(callbacks, verbose, steps))
        if return_dict:
            return logs
        return list(logs.values()) if len(logs) > 1 else logs["loss"]

    def _evaluate_padded(self, batches: Iterable[Any], callbacks: Any) -> dict[str, Any]:
        self.stop_evaluating = False
        size = 0  # The largest batch so far, to which a short one is padded.
        callbacks.on_test_begin()
        self.reset_metrics()
        for step, (images, labels, weights) in enumerate(batches):
            callbacks.on_test_batch_begin(step)
            size = max(size, len(images))
            logs = self._measure(images, replicas.forward(self, images, size), labels, weights)
            callbacks.on_test_batch_end(step, logs)
            if self.stop_evaluating:
                break
        logs = _metric_logs(self)
        callbacks.on_test_end(logs)
        return logs

    def _measure(self, images: Any, outputs: Any, labels: Any, weights: Any) -> dict[str, Any]:
        x, y, y_pred, sample_weight = keras.tree.map_structure(
            lambda part: part if part is None else keras.ops.convert_to_tensor(part),
            (images, labels, outputs, weights),
        )
        with replicas.scope(self):
            loss = self.compute_loss(x, y, y_pred, sample_weight, training=False)
            if replicas.strategy(self):  # There a loss is one replica's share of the whole.
                loss = loss * replicas.count(self)
            tracker = next(metric for metric in self.metrics if metric.name == "loss")
            tracker.update_state(loss, sample_weight=len(images))
            return self.compute_metrics(x, y, y_pred, sample_weight)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """As Keras's `predict`, but checks the images. It also takes a split, of any classes."""
        if isinstance(x, Split):
            x = pipeline.prepare(x.without_labels(), headless(self.config), batch_size or 32)
        with self._checking(has_labels=False) as checked:
            x, _ = checked(x)
            if not replicas.is_spread(self):
                return super().predict(x, batch_size, verbose, steps, callbacks)
            batches, steps = _batches((x, None, None), batch_size, steps)
            return self._predict_padded(batches, self._callback_list(callbacks, verbose, steps))

    def _predict_padded(self, batches: Iterable[Any], callbacks: Any) -> Any:
        self.stop_predicting = False
        size, outputs = 0, []
        callbacks.on_predict_begin()
        for step, (images, _, _) in enumerate(batches):
            callbacks.on_predict_batch_begin(step)
            size = max(size, len(images))
            outputs.append(replicas.forward(self, images, size))
            callbacks.on_predict_batch_end(step, {"outputs": outputs[-1]})
            if self.stop_predicting:
                break
        callbacks.on_predict_end()
        return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *outputs)

    def _callback_list(self, callbacks: Any, verbose: Any, steps: int | None) -> Any:
        if isinstance(callbacks, keras.callbacks.CallbackList):
            return callbacks
        options = {"verbose": verbose, "epochs": 1, "steps": steps}
        return keras.callbacks.CallbackList(callbacks, False, verbose != 0, self, **options)


def _keeping_weights(model: Any, step: Any) -> Any:
    """JAX's loops take the weights out of a model, and lose them if the next batch is refused."""
    if not hasattr(model, "jax_state_sync") or getattr(step, "func", None) is _step_or_restore:
        return step
    return functools.partial(_step_or_restore, model, step)


def _step_or_restore(model: Any, step: Any, state: Any, *batches: Any) -> Any:
    try:
        return step(state, *batches)
    except Exception:
        groups = [model.trainable_variables, model.non_trainable_variables]
        if len(state) == 4:  # Training.
            groups.append(model.optimizer.variables)
        if len(state) > 2:  # Training or evaluation.
            groups.append(model.metrics_variables)
        with contextlib.suppress(RuntimeError):  # A step that started has donated the buffers.
            model.jax_state_sync()
            for variables, values in zip(groups, state, strict=True):
                for variable, value in zip(variables, values, strict=True):
                    variable.assign(value)
        raise


def measuring(model: Any, batches: Iterable[Any], logs: dict[str, Any]) -> Iterator[Any]:
    """Yields batches with their outputs, and then fills `logs` as `evaluate` would have."""
    model.reset_metrics()
    for images, labels, outputs in batches:
        model._measure(images, outputs, labels, None)
        yield images, labels, outputs
    logs.update(_metric_logs(model))


def _metric_logs(model: Any) -> dict[str, Any]:
    if replicas.adds_up_metrics() and replicas.hosts()[0]:
        model.reset_metrics()  # Each host has seen all the images.
    logs = {name: _as_log_value(value) for name, value in model.get_metrics_result().items()}
    return {"loss": logs.pop("loss"), **logs}


def _as_log_value(value: Any) -> Any:
    array = as_array(value)
    return array if array.ndim else float(array)


def _batches(
    data: tuple[Any, Any, Any], batch_size: int | None, steps: int | None
) -> tuple[Iterator[list[Any]], int | None]:
    """Returns `[images, labels, weights]` for each batch, and their number if it is known."""
    source = x = data[0]
    total = None
    if hasattr(x, "shape"):
        size = batch_size or 32
        total = math.ceil(len(x) / size)
        cuts = (slice(start, start + size) for start in range(0, len(x), size))
        source = (tuple(part if part is None else part[cut] for part in data) for cut in cuts)
    elif isinstance(x, keras.utils.PyDataset):
        total = x.num_batches
        source = (x[index] for index in (range(total) if total else itertools.count()))
    else:
        with contextlib.suppress(TypeError):
            total = len(x)

    def unpacked(batch: Any) -> list[Any]:
        parts = keras.utils.unpack_x_y_sample_weight(batch)
        return [part if part is None else as_array(part) for part in parts]

    return map(unpacked, itertools.islice(source, steps)), steps or total


def _with_class_weights(batches: Any, class_weight: dict[int, float]) -> Any:
    """Keras refuses class weights beside the weights that mark a batch's padding."""
    table = tf.constant([*(class_weight.get(c, 1.0) for c in range(max(class_weight) + 1)), 1.0])

    def weigh(images: Any, labels: Any, weights: Any) -> tuple[Any, ...]:
        classes = tf.argmax(labels, -1) if math.prod(labels.shape[1:]) > 1 else labels
        classes = tf.minimum(tf.cast(tf.reshape(classes, [-1]), tf.int32), len(table) - 1)
        return images, labels, weights * tf.cast(tf.gather(table, classes), weights.dtype)

    return batches.map(graph_function(weigh))


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_memory = type(error).__name__ in ("ResourceExhaustedError", "OutOfMemoryError")
        if not is_memory and not any(words in str(error) for words in _OUT_OF_MEMORY):
            raise
        raise MemoryError(
            "The device ran out of memory in training. Two options save memory and leave the "
            "result as it is: gradient accumulation (a smaller `device_batch_size` in a run, or "
            "`training.AdamW(..., accumulation=4)` with smaller batches) and rematerialisation "
            "(`rematerialize=True`, for a run or a ViT). On the command line, write "
            "`--set device_batch_size=4 --set rematerialize=true`."
        ) from error
