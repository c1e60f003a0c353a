"""The masked autoencoder, against transformers' and in a run."""

import keras
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from keras_vit import MaskedAutoencoder, ViT, ViTConfig, data, training
from keras_vit.layers import DecoderConfig
from tests.checkpoints import peers
from tests.helpers import TINY, close, colour_folder, numpy, pixels, tiny, trained
from tests.scenes import scene_folder
from tests.training.test_survival import copying, same

RUN = {
    "architecture": TINY | {"num_layers": 1},
    "image_size": 16,
    "decoder": {"hidden_dim": 8},
    "epochs": 2,
    "batch_size": 8,
    "checkpoint_minutes": 0,
    "verbose": 0,
}


def saved_peer(folder, normalizes=True):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 24}
    config = transformers.ViTMAEConfig(
        **sizes,
        **{f"decoder_{key}": value // 2 or 2 for key, value in sizes.items()},
        image_size=16,
        patch_size=4,
        norm_pix_loss=normalizes,
    )
    torch.manual_seed(0)
    peer = transformers.ViTMAEForPreTraining(config).eval()
    for weight in peer.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    peer.save_pretrained(folder)
    return peer


def against(peer, model, images, tolerance):
    """Gives both the same scores, by which transformers chooses its mask too."""
    scores = np.random.default_rng(0).random((len(images), model.num_patches), "float32")
    with torch.no_grad():
        expected = peer(peers.normalized(images, model.config), noise=torch.tensor(scores))
    found = model(images, scores)
    close(found["hidden"], expected.mask)
    close(found["predictions"], expected.logits, tolerance)
    close(model.compute_loss(images, None, found), expected.loss, tolerance)


@pytest.mark.parametrize("normalizes", [True, False])
def test_the_loss_and_the_predictions_are_transformers(normalizes, tmp_path):
    peer = saved_peer(tmp_path, normalizes)
    against(peer, MaskedAutoencoder.from_preset(tmp_path), pixels(), 1e-4)


@pytest.mark.slow_to_compile
def test_a_run_resumes_exactly_and_keeps_its_decoder(tmp_path, blank_pictures):
    photos, folder = colour_folder(tmp_path / "photos", 7), tmp_path / "run"
    callbacks = copying(tmp_path / "whole", folder, 1, 1)
    expected = training.train(
        None, photos, "cifar_mae", tmp_path / "whole", callbacks=callbacks, **RUN
    )
    assert (folder / "checkpoint.npz").exists()
    same(resumed := training.train(None, photos, "cifar_mae", folder, **RUN), expected)

    assert type(keras.models.load_model(folder / "model.keras")) is ViT
    again = MaskedAutoencoder.from_preset(folder)
    again.compile()
    loss = again.evaluate(data.prepare(data.load(photos).validation, again, 8), verbose=0)
    close(loss, resumed.metrics["validation_loss"])


def test_it_trains_with_fit_and_is_saved_whole(tmp_path):
    model = MaskedAutoencoder(tiny(num_layers=1, pooling="average"), 0.5, {"hidden_dim": 8})
    before = model.vit.get_weights()
    model.compile()
    model.fit(pixels(4), verbose=0)
    changed = [not np.array_equal(*x) for x in zip(before, model.vit.get_weights(), strict=True)]
    assert changed[0] and not any(changed[-2:])  # The head is left alone.
    model.save(tmp_path / "a.keras")
    copy = keras.models.load_model(tmp_path / "a.keras")
    close(copy.reconstruct(pixels()).restored, model.reconstruct(pixels()).restored, 1e-3)


@pytest.mark.any_backend
class TestOnOneBackend:
    def test_the_encoder_sees_only_the_visible_quarter(self):
        model = trained(MaskedAutoencoder(tiny()))
        original, masked, _ = model.reconstruct(pixels())
        assert (masked == original).all(axis=-1).mean() == pytest.approx(0.25, abs=0.01)
        close(model(masked)["predictions"], numpy(model(original)["predictions"]))
        first, second = (numpy(model(original, training=True)["hidden"]) for _ in range(2))
        assert (first != second).any() and (first.sum(axis=1) == 12).all()

    @pytest.mark.parametrize("normalizes", [True, False])
    def test_the_reconstruction_is_transformers_in_pixels(self, normalizes, tmp_path):
        peer, images = saved_peer(tmp_path, normalizes), pixels()
        model = MaskedAutoencoder.from_preset(tmp_path)
        inputs, hidden = peers.normalized(images, model.config), numpy(model(images)["hidden"])
        with torch.no_grad():
            found, true = peer(inputs, noise=torch.tensor(hidden)), peer.patchify(inputs)
        values = found.logits
        if normalizes:
            values = values * (true.var(-1, keepdim=True) + 1e-6) ** 0.5 + true.mean(-1, True)
        pasted = peer.unpatchify(torch.where(found.mask[..., None] > 0, values, true))
        expected = pasted.permute(0, 2, 3, 1).numpy() * model.config.std + model.config.mean
        close(model.reconstruct(images).restored, np.clip(255 * expected, 0, 255), 0.02)

    def test_the_decoder_of_b16_is_the_papers(self):
        found = DecoderConfig.beside(ViTConfig())
        assert (found.hidden_dim, found.num_layers, found.num_heads) == (512, 8, 16)
        recipe = training.get_recipe("mae")
        assert (recipe.optimizer, recipe.make_optimizer(9).beta_2) == ("adamw", 0.95)

    def test_pre_training_goes_on_from_a_checkpoints_decoder(self, tmp_path, blank_pictures):
        saved_peer(start := tmp_path / "start")
        photos = data.load(colour_folder(tmp_path / "photos", 4) / "red", validation_fraction=0)
        options = {"epochs": 1, "batch_size": 4, "learning_rate": 1e-3, "warmup": 0, "verbose": 0}
        model = MaskedAutoencoder.from_preset(start)
        before = model.decoder.get_weights()
        training.train(start, photos, "mae", tmp_path / "by name", **options)
        training.train(model, photos, output=tmp_path / "in place", **options)
        by_name = MaskedAutoencoder.from_preset(tmp_path / "by name")
        for old, *new in zip(
            before, by_name.decoder.get_weights(), model.decoder.get_weights(), strict=True
        ):
            close(*new)
            close(new[0], old, 2e-3)  # One step of Adam.
        assert not np.array_equal(before[0], model.decoder.get_weights()[0])

    def test_the_images_of_masks_can_be_pre_trained_on(self, tmp_path):
        scene_folder(folder := tmp_path / "scenes", 4)
        for path in folder.rglob("00.png"):
            Image.open(path).resize((21, 23), Image.Resampling.NEAREST).save(path)
        dataset = data.load(folder, task="segmentation", validation_fraction=0)
        training.train(None, dataset, "cifar_mae", tmp_path / "run", **RUN | {"epochs": 1})
        with Image.open(tmp_path / "run/predictions.png") as picture:
            assert picture.height > 600  # Three rows.

    def test_another_size(self, tmp_path):
        saved_peer(tmp_path)
        model = MaskedAutoencoder.from_preset(tmp_path, image_size=(8, 24))
        assert model.reconstruct(pixels(3)).restored.shape == (3, 8, 24, 3)

    def test_what_cannot_work_says_why(self, tmp_path):
        saved_peer(tmp_path)
        for action, message in {
            lambda: MaskedAutoencoder(tiny(mlp="locality")): "the blocks need them all",
            lambda: MaskedAutoencoder(tiny(stem={"stages": [[4]]})): "hide nothing",
            lambda: MaskedAutoencoder(tiny(), 0.99): "leaves 0 of 16",
            lambda: MaskedAutoencoder(tiny(), decoder={"hiden_dim": 8}): "hidden_dim",
            lambda: MaskedAutoencoder(tiny()).compile(loss="mse"): "its own loss",
            lambda: MaskedAutoencoder(tiny())(pixels(), np.zeros((2, 9))): "score for each",
            lambda: MaskedAutoencoder.from_preset("vit_b16"): "has no decoder",
            lambda: MaskedAutoencoder.from_preset(tmp_path, channels=1): "start a new one",
        }.items():
            with pytest.raises((ValueError, TypeError), match=message):
                action()
