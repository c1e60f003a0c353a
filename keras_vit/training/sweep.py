"""The paper's search for a learning rate on a development split."""

import dataclasses

import keras

from keras_vit.data import Split, hold_out
from keras_vit.models import ImageModel
from keras_vit.training.callbacks import DivergenceError
from keras_vit.training.distillation.loop import loop_for
from keras_vit.training.options import Options
from keras_vit.training.recipe import Recipe
from keras_vit.training.run_folder import SWEEP, RunFolder


def best_learning_rate(
    model: ImageModel, data: Split, recipe: Recipe, folder: RunFolder, options: Options
) -> float:
    """Trains a copy of the model at each of the recipe's learning rates, and returns the best."""
    assert isinstance(recipe.learning_rate, tuple)
    # The paper takes the last images, which in a folder would all be of one class.
    train, dev = hold_out(data, recipe.dev_fraction, options.seed)
    if dev is None:
        raise ValueError(
            "A sweep needs a development split, but none can be drawn. Pass one `learning_rate`, "
            "or more images and a `dev_fraction` above 0."
        )
    scores = folder.read_json(SWEEP) if folder.has(SWEEP) else {}
    if not scores:
        folder.write_json(SWEEP, scores)  # This makes `folder.has_work()` true.
    for rate in recipe.learning_rate:
        part = f"sweep_{rate}"
        if str(rate) not in scores:
            options.say(f"Trying the learning rate {rate} against {len(dev):,} held-out images.")
            keras.utils.set_random_seed(options.seed)
            trial = recipe.replace(learning_rate=rate)
            no_callbacks = dataclasses.replace(options, callbacks=())
            try:
                with folder.part(part) as inner:
                    copy = model.reconfigure()
                    loop = loop_for(options)(copy, train, dev, trial, inner, no_callbacks)
                    score = loop.run().best_score
            except DivergenceError:
                score = None
            scores[str(rate)] = score
            folder.write_json(SWEEP, scores)
        folder.discard(part)

    finished = {rate: score for rate, score in scores.items() if score is not None}
    if not finished:
        raise FloatingPointError("The loss became non-finite at every rate. Try lower ones.")
    return float(max(finished, key=finished.__getitem__))
