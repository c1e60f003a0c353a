"""Segmentation, from the head to the report."""

import json
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from PIL import Image
from sklearn import metrics

from keras_vit import BiT, ViT, data, evaluation, inspection, training
from keras_vit.inference import Segmenter, tiling
from keras_vit.layers.interpolation import resized
from keras_vit.optimization import MaskLoss
from keras_vit.training.plan import resolve_recipe
from tests.helpers import TINY, close, numpy, pixels, tiny, trained
from tests.scenes import NAMES, PAINTS, save, scene_folder, scenes
from tests.test_cli import call
from tests.training.test_survival import at, interrupt, same_weights


def new_model(**settings):
    own = {"task": "segmentation", "class_names": NAMES, "image_size": (16, 24), "num_layers": 1}
    return tiny(**own | settings)


def scores(truth, said):
    truth, said = (np.concatenate([np.ravel(x) for x in masks]) for masks in (truth, said))
    known = truth[truth != 255], said[truth != 255]
    return [metrics.jaccard_score(*known, average="macro"), metrics.accuracy_score(*known)]


def test_a_bare_fit_learns_and_is_saved_with_its_metrics(tmp_path):
    keras.utils.set_random_seed(0)
    model, (images, masks) = new_model(), scenes(8, seed=1)
    masks[:, :3] = 255
    model.compile(training.AdamW(1e-2))
    model.fit(data.prepare(scenes(32, (32, 48), 8), model, 8, training=True), epochs=6, verbose=0)
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert numpy(loaded.get_layer("head").source_size).tolist() == [32, 48]
    expected = scores(masks, model.segment(images))
    close(loaded.evaluate(images, masks, verbose=0)[1:], expected, 1e-3)
    assert expected[0] > 0.8


@pytest.mark.any_backend
@pytest.mark.parametrize("recipe", ["finetune", training.get_recipe("finetune")])
def test_no_kind_of_recipe_mirrors_classes_that_have_a_side(recipe, tmp_path):
    scene_folder(tmp_path, names=["body", "left_lung", "right_lung"])
    lungs = data.load(tmp_path, task="segmentation")
    assert list(resolve_recipe(None, lungs, recipe, {}, None)[0].augment) == []


@pytest.mark.any_backend
def test_tiles_have_the_size_of_the_images_that_were_learned_last():
    model = new_model()
    model.compile()
    for size in ((32, 48), (64, 96)):
        model.fit(data.prepare(scenes(2, size, 8), model, 2, training=True), verbose=0)
        assert numpy(model.get_layer("head").source_size).tolist() == list(size)


@pytest.mark.slow_to_compile
def test_the_loss_and_the_resizing_match_pytorchs():
    logits, (_, masks) = (
        np.random.default_rng(0).normal(size=(2, 16, 24, 4)).astype("float32"),
        scenes(2),
    )
    masks[0, :5] = 255
    weights, expected = torch.tensor([1, 2, 3, 4.0]), []
    for own, mask in zip(torch.tensor(logits), torch.tensor(masks).long(), strict=True):
        own, mask = own[mask != 255], mask[mask != 255]
        dice = [
            1 - (2 * chance[mask == c].sum() + 1) / (chance.sum() + (mask == c).sum() + 1)
            for c, chance in enumerate(own.softmax(-1).T[:3])
        ]
        expected.append(torch.nn.functional.cross_entropy(own, mask, weights) + np.mean(dice))
    close(
        MaskLoss(class_weights=weights.tolist(), reduction=None)(masks, logits), np.array(expected)
    )
    assert float(MaskLoss()(masks * 0 + 255, logits)) == 0
    for size in ((40, 31), (7, 9)):
        planes = torch.tensor(logits).permute(0, 3, 1, 2)
        theirs = torch.nn.functional.interpolate(planes, size, mode="bilinear", antialias=True)
        close(resized(keras.ops.array(logits), *size), theirs.permute(0, 2, 3, 1).numpy())


@pytest.mark.slow_to_compile
def test_a_model_of_variable_size_takes_any():
    model = trained(new_model(variable_size=True, registers=2))
    fixed = model.reconfigure(variable_size=False)
    batches = tf.data.Dataset.from_generator(
        lambda: [pixels(1, (16, 24)), pixels(1, (8, 12))],
        output_signature=tf.TensorSpec((None, None, None, 3)),
    )
    close(model.predict(batches.take(1), verbose=0), numpy(fixed(pixels(1, (16, 24)))), 1e-4)
    assert model.predict(batches.skip(1), verbose=0).shape == (1, 8, 12, 3)


@pytest.mark.any_backend
class TestOnOneBackend:
    @pytest.mark.parametrize(
        "build",
        [
            lambda: tiny(pooling="attention", lora_rank=2),
            lambda: tiny(positions="rope", registers=2, patch_size=8, frozen_blocks=2),
            lambda: tiny(pre_norm=True, projection_dim=8, final_norm="after_pooling", channels=1),
            lambda: tiny(stem={"depths": (1,), "width": 32}, patch_size=1, dtype="mixed_bfloat16"),
            lambda: BiT(depths=(1, 1), width=32, image_size=16, num_classes=3, crop_fraction=0.9),
        ],
    )
    def test_every_kind_of_encoder_takes_the_head_and_keeps_its_features(self, build):
        start, (images, masks) = trained(build()), scenes(2, (16, 16))
        model = start.reconfigure(task="segmentation", class_names=NAMES)
        images = images[..., : model.config.channels]
        close(model.embed(images), start.reconfigure(crop_fraction=None).embed(images), 0.05)
        model.compile("sgd")
        before, head = model.get_weights(), model.get_layer("head").get_weights()
        model.fit(images, masks, epochs=2, verbose=0)
        after = model.get_layer("head").get_weights()
        assert (
            sum(not np.array_equal(a, b) for a, b in zip(head, after, strict=True)) == len(head) - 1
        )
        for weight, value in zip(model.weights, before, strict=True):
            assert weight.trainable or np.array_equal(numpy(weight), value)
        assert [mask.shape for mask in model.segment([pixels(1, (9, 31))[0]])] == [(9, 31)]

    def test_a_mask_is_the_argmax_of_the_enlarged_logits(self, monkeypatch):
        monkeypatch.setattr(tiling, "_BAND_VALUES", 1000)
        model, [image] = trained(new_model()), pixels(1, (37, 50))
        small = np.array(Image.fromarray(image).resize((24, 16), Image.Resampling.BILINEAR))
        logits = torch.tensor(numpy(model(small[None]))).permute(0, 3, 1, 2)
        expected = torch.nn.functional.interpolate(logits, (37, 50), mode="bilinear")[0].argmax(0)
        assert np.array_equal(model.segment(image)[0], expected) and len(expected.unique()) > 1

    def test_a_large_image_is_tiled_in_bounded_memory(self, monkeypatch):
        def by_colour(images):
            assert images.shape[1:] == (32, 48, 3) and len(images) <= 4
            distances = np.abs(images[..., None, :] - PAINTS).sum(axis=-1)
            return np.pad(-distances, [(0, 0)] * 3 + [(0, 17)], constant_values=-999)

        monkeypatch.setattr(tiling, "_BAND_VALUES", 50_000)
        config = new_model().config.replace(image_size=(32, 48), class_names=None, num_classes=20)
        [image], [mask] = scenes(1, (1001, 203), cell=3)
        tracemalloc.start()
        [(_, found)] = Segmenter(by_colour, config, (32, 48), 4).each([image])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert np.array_equal(found, mask) and peak < 4 * mask.size * 20 / 2
        # A model that learned from images of this size sees them whole, as it does if told to.
        for size, tiles in (((1001, 203), None), ((32, 48), False)):
            [(_, shrunk)] = Segmenter(by_colour, config, size, 4, tiles).each([image])
            assert (shrunk == mask).mean() < 0.6

    def test_probabilities_are_pytorchs_and_decide_the_mask_in_tiles_too(self):
        model, (images, _) = trained(new_model()), scenes(1)
        close(
            model.segment(images, probabilities=True)[0],
            torch.tensor(model.predict(images, verbose=0)[0]).softmax(-1).numpy(),
        )
        large, _ = scenes(1, (45, 70))
        for options in ({}, {"tiles": True}, {"tiles": False, "views": 2}):
            [probs] = model.segment(large, probabilities=True, **options)
            assert (probs.shape, probs.dtype) == ((45, 70, 3), "float32") and probs.min() >= 0
            close(probs.sum(axis=-1), np.ones((45, 70)))
            assert np.array_equal(probs.argmax(axis=-1), model.segment(large, **options)[0])

    def test_the_report_agrees_with_scikit_learn_at_each_images_size(self, tmp_path):
        model, truths = trained(new_model(class_names=[*NAMES, "unseen"])), []
        model.get_layer("head").cell_scores.bias.assign([0, 0, 0, -1e4])
        for index, size in enumerate([(16, 24), (31, 20), (70, 90)]):
            [image], [mask] = scenes(1, size, seed=index)
            mask[:2] = 255
            save(tmp_path / f"images/{index}.png", image)
            truths.append(np.array(Image.open(save(tmp_path / f"masks/{index}.png", mask))))
        split = data.load(tmp_path, task="segmentation", validation_fraction=0).train
        report, said = evaluation.evaluate(model, split), model.segment(split.paths)
        close([report.mean_iou, report.pixel_accuracy], scores(truths, said))
        close(report.per_image[1], scores(truths[1:2], said[1:2]))
        assert report.examples == 3 and report.per_class[3]["iou"] is None
        report.save(tmp_path / "report")
        assert json.loads((tmp_path / "report/evaluation.json").read_text())["examples"] == 3

        images, masks = scenes(3)
        unet = keras.Sequential([keras.Input((16, 24, 3)), model])
        expected = scores(masks, model.segment(images))[0]
        close(evaluation.evaluate(model, data.prepare((images, masks), model)).mean_iou, expected)
        close(evaluation.evaluate(unet, (images, masks)).mean_iou, expected)

    def test_keras_losses_and_metrics_read_masks_rightly_or_are_refused(self):
        model, (images, masks) = trained(new_model()), scenes(2)
        masks[:, :4] = 255
        chosen = [keras.metrics.MeanIoU(3), "accuracy"]
        model.compile(loss="sparse_categorical_crossentropy", metrics=chosen)
        found = model.evaluate(images, masks, verbose=0)
        logits = torch.tensor(numpy(model(images))).permute(0, 3, 1, 2)
        loss = torch.nn.functional.cross_entropy(
            logits, torch.tensor(masks).long(), ignore_index=255
        )
        close(found, [float(loss), *scores(masks, model.segment(images))], 1e-4)
        for wrong in ({"loss": "dice"}, {"loss": "binary_crossentropy"}, {"metrics": ["auc"]}):
            with pytest.raises(ValueError, match="cannot read masks"):
                model.compile(**wrong)

    def test_black_and_white_masks_are_two_classes_in_a_plain_fit(self):
        model, (images, masks) = trained(new_model(class_names=["a", "b"])), scenes(2, classes=2)
        model.compile()
        assert model.evaluate(images, masks * 255, verbose=0) == model.evaluate(
            images, masks, verbose=0
        )
        with pytest.raises(ValueError, match="black and white"):
            model.fit(tf.data.Dataset.from_tensors((images, masks * 255)))
        with pytest.raises(ValueError, match="index 0 has the value 2"):
            model.fit(images, masks * 2)

    def test_a_run_resumes_exactly_and_notices_a_changed_mask(self, tmp_path, blank_pictures):
        masks = scene_folder(tmp_path / "scenes", 11)
        options = {"preset": None, "architecture": TINY | {"dropout": 0.1}, "curriculum": [8]}
        options |= {"epochs": 2, "checkpoint_minutes": 0, "verbose": 0, "balance_classes": True}
        options |= {"augment": ["random_crop", "pad_crop", "cutmix"], "learning_rate": 3e-3}

        def run(**more):
            dataset = data.load(tmp_path / "scenes", task="segmentation")
            return training.train(None, dataset, **options, **more)

        with pytest.raises(KeyboardInterrupt):
            run(output=tmp_path / "a", callbacks=at(1, 1, interrupt))
        same_weights(run(output=tmp_path / "a"), run())
        save(tmp_path / "scenes/masks/03.png", masks[4])
        with pytest.raises(ValueError, match="03.png has another label"):
            run(output=tmp_path / "a")

    def test_the_commands(self, tmp_path, capsys):
        masks, run = scene_folder(tmp_path / "scenes", 16), tmp_path / "run"
        (start := trained(tiny(crop_fraction=0.9))).save(tmp_path / "start.keras")
        flags = ["--task", "segmentation", "--preset", tmp_path / "start.keras", "--output", run]
        _, out, _ = call(capsys, "train", tmp_path / "scenes", *flags, "--recipe", "linear_probe")
        assert "Validation mean IoU: 0." in out
        model = ViT.from_preset(run)
        assert model.image_size == (16, 24) and model.get_layer("block_0").trainable
        close(
            model.get_layer("block_0").get_weights()[-1],
            start.get_layer("block_0").get_weights()[-1],
        )

        photos, folder = tmp_path / "scenes/images", tmp_path / "out"
        namesake = save(tmp_path / "00.jpg", PAINTS[masks[5]][:9])
        call(capsys, "predict", run, photos / "00.png", namesake, "--output", folder)
        with Image.open(folder / "00.png") as first, Image.open(folder / "00_2.png") as second:
            assert first.mode == "P" and np.array_equal(first, model.segment(photos / "00.png")[0])
            assert second.size == (24, 9) and (folder / "00_overlay.png").exists()
        status, _, err = call(capsys, "predict", run, photos / "00.png", "--output", photos)
        assert status and "Nothing was replaced" in err

        result = json.loads(call(capsys, "evaluate", run, tmp_path / "scenes", "--json")[1])
        held = data.load(tmp_path / "scenes", task="segmentation").validation.paths
        expected = scores(masks[[int(path[-6:-4]) for path in held]], model.segment(held))
        close([result["mean_iou"], result["pixel_accuracy"]], expected)
        assert (result["examples"], result["left_out"]) == (2, 14) and expected[0] > 0.6

    def test_the_wrong_method_or_settings_name_the_right_ones(self):
        model = trained(new_model())
        with pytest.raises(ValueError, match="cannot `classify`. Use `segment`"):
            model.classify(pixels())
        with pytest.raises(ValueError, match='Attach one with `task="segmentation"`'):
            model.reconfigure(num_classes=0).segment(pixels())
        with pytest.raises(ValueError, match="needs `class_names` or `num_classes`"):
            tiny().reconfigure(task="segmentation")
        with pytest.raises(ValueError, match="needs a token for each patch"):
            model.reconfigure(merge_tokens=1)
        with pytest.raises(ValueError, match="needs a classification head"):
            inspection.class_map(model, pixels())
        assert inspection.attention_rollout(model, pixels()).shape == (2, 4, 6)
