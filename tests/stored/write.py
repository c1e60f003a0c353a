"""Writes the current format version's stored files. See README.md beside this file."""

import tempfile
from pathlib import Path

import keras
import numpy as np

from keras_vit import BiT, MaskedPatchModel, training
from keras_vit.config.versions import FORMAT_VERSION
from keras_vit.models.wrapped import Wrapped
from tests.helpers import colour_folder, pixels, tiny, trained


class Interrupt(keras.callbacks.Callback):
    steps = 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        if self.steps == 5:
            raise KeyboardInterrupt


def train(stored, output, **options):
    """The stored run: two epochs of three steps on the stored photos."""
    options |= {"epochs": 2, "batch_size": 4, "augment": ["flip"], "verbose": 0}
    return training.train(stored / "plain.keras", stored / "photos", output=output, **options)


def models():
    one = {"num_layers": 1}
    quantised = trained(tiny(**one))
    quantised.quantize("int8")
    compiled = trained(tiny(**one, lora_rank=2, merge_tokens=2, pooling="average"))
    compiled.compile()
    compiled.fit(pixels(), np.arange(2), verbose=0)
    several = trained(tiny(**one, multi_label=True, variable_size=True))
    several.compile(training.get_recipe("paper_finetune_vtab").make_optimizer(1000))
    several.fit(pixels(), np.ones((2, 3)), verbose=0)
    foreign = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Conv2D(2, 4, 4)])
    stem = {"depths": (1,), "width": 4, "groups": 2}
    return {
        "plain": trained(tiny(**one, class_names=["cat", "chien", "鳥"], pre_logits_dim=4)),
        "hybrid": trained(tiny(**one, stem=stem, patch_size=1, positions="relative")),
        "locality": trained(tiny(mlp="locality", positions="2d", layer_scale=0.1)),
        "quantised": quantised,
        "lora": compiled,
        "multi_label": several,
        "features": several.feature_extractor(),
        "wrapped": trained(Wrapped(stem=foreign, image_size=16, num_classes=3)),
        "bit": trained(BiT(image_size=16, num_classes=3, **stem)),
    }


def main():
    (stored := Path(__file__).with_name(f"v{FORMAT_VERSION}")).mkdir()
    keras.utils.set_random_seed(0)
    expected = {}
    for name, model in models().items():
        model.save(stored / f"{name}.keras")
        expected[name] = model.predict_on_batch(pixels())
    masked = trained(MaskedPatchModel(tiny(num_layers=1, num_classes=0)))
    masked.save(stored / "masked.keras")
    expected["masked"] = masked.vit.predict_on_batch(pixels())

    colour_folder(stored / "photos" / "train", 4, suffix=".png")
    colour_folder(stored / "photos" / "validation", 1, suffix=".png")
    with tempfile.TemporaryDirectory() as whole:
        expected["run"] = train(stored, whole).model.predict_on_batch(pixels())
    try:
        train(stored, stored / "run", callbacks=[Interrupt()], checkpoint_minutes=0)
    except KeyboardInterrupt:
        (stored / "run" / ".lock").unlink(missing_ok=True)
    np.savez(stored / "expected.npz", images=pixels(), **expected)


if __name__ == "__main__":
    main()
