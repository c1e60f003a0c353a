"""Published checkpoints on real photos, against transformers."""

import csv

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from keras_vit import MaskedAutoencoder, ViT, data, evaluation, inspection, zero_shot
from keras_vit.checkpoints.presets import PRESETS
from keras_vit.images import resize
from tests.checkpoints import peers
from tests.helpers import ROOT, close, numpy
from tests.tasks.test_autoencoder import against

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def photos():
    return sorted((ROOT / "tests/photos").glob("*.jpg"))


@pytest.fixture(scope="module")
def vit_b16():
    return ViT.from_preset("vit_b16")


def peer(preset, kind, processor, photos, size=None):
    repository = PRESETS[preset].repository
    options = {"size": dict(zip(("height", "width"), size, strict=True))} if size else {}
    pictures = [Image.open(path).convert("RGB") for path in photos]
    inputs = processor.from_pretrained(repository)(pictures, return_tensors="pt", **options)
    with torch.no_grad():
        model = kind.from_pretrained(repository)
        model.config.mask_ratio = 0.0  # MAE would hide patches.
        return model(**inputs, **({"interpolate_pos_encoding": True} if size else {}))


@pytest.mark.parametrize(
    "size", [(224, 224), pytest.param((256, 192), marks=pytest.mark.any_backend)]
)
def test_vit_b16_logits(vit_b16, photos, size):
    kinds = (transformers.ViTForImageClassification, transformers.ViTImageProcessorPil)
    expected = peer("vit_b16", *kinds, photos, size).logits
    model = vit_b16 if size == (224, 224) else ViT.from_preset("vit_b16", image_size=size)
    images = [Image.open(p).convert("RGB").resize(size[::-1], Image.BILINEAR) for p in photos]
    close(model.predict_on_batch(np.stack(images)), expected, 1e-3)
    assert model.class_names[0] == "tench, Tinca tinca"


@pytest.mark.parametrize(
    ("preset", "processor"),
    [
        ("dinov2_s14", "BitImageProcessorPil"),
        pytest.param("dinov2_reg_s14", "BitImageProcessorPil", marks=pytest.mark.any_backend),
        pytest.param("dinov2_b14", "BitImageProcessorPil", marks=pytest.mark.slow),
        pytest.param("vit_b16_in21k", "ViTImageProcessorPil", marks=pytest.mark.any_backend),
        pytest.param("mae_b16", "ViTImageProcessorPil", marks=pytest.mark.any_backend),
    ],
)
def test_features(preset, processor, photos):
    expected = peer(preset, transformers.AutoModel, getattr(transformers, processor), photos)
    model = ViT.from_preset(preset)
    close(model.embed(photos), expected.last_hidden_state[:, 0], 1e-3)
    assert model.config.replace(source=None) == PRESETS[preset].config()


@pytest.mark.any_backend
def test_vit_ti16_logits(photos):
    row, model = PRESETS["vit_ti16"], ViT.from_preset("vit_ti16")
    theirs = peers.import_timm().create_model(f"hf-hub:{row.repository}", pretrained=True).eval()
    images = np.stack([resize(np.asarray(Image.open(path)), model.config) for path in photos])
    with torch.no_grad():
        close(model(images), theirs(peers.normalized(images, model.config)), 1e-3)
    saved = theirs.pretrained_cfg
    assert (model.config.crop_fraction, [*model.config.mean] * 3) == (
        saved["crop_pct"],
        saved["mean"],
    )
    assert model.config.replace(source=None) == row.config()


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("step", "needed"), [(20, 25), pytest.param(1, 498, marks=pytest.mark.slow)]
)
def test_classify_agrees_with_the_reference(vit_b16, research_data, step, needed):
    with open(research_data / "imagenet500-reference.csv") as file:
        rows = list(csv.DictReader(file))[::step]
    answers = vit_b16.classify([research_data / "imagenet500" / row["file"] for row in rows], 1, 4)
    names = [vit_b16.class_names[int(row["top1"])] for row in rows]
    assert sum(answer[0][0] == name for answer, name in zip(answers, names, strict=True)) >= needed
    assert vit_b16.config.replace(source=None) == PRESETS["vit_b16"].config()


@pytest.mark.any_backend
def test_the_pipeline_sees_what_classify_sees(vit_b16, photos, tmp_path):
    for path, answer in zip(photos, vit_b16.classify(photos, top_k=1), strict=True):
        (tmp_path / answer[0][0]).mkdir()
        (tmp_path / answer[0][0] / path.name).symlink_to(path)
    assert evaluation.evaluate(vit_b16, data.load(tmp_path).train).accuracy == 1


@pytest.mark.slow_to_compile
def test_attention_maps_match_eager_attention(vit_b16, photos):
    repository = PRESETS["vit_b16"].repository
    eager = transformers.ViTModel.from_pretrained(repository, attn_implementation="eager")
    inputs = transformers.ViTImageProcessorPil.from_pretrained(repository)(
        Image.open(photos[1]).convert("RGB"), return_tensors="pt"
    )
    with torch.no_grad():
        expected = torch.stack(eager(**inputs, output_attentions=True).attentions, 1)
    close(inspection.attention_maps(vit_b16, photos[1]), expected, 1e-4)


@pytest.mark.any_backend
def test_the_class_map_tells_the_cat_from_the_dog(vit_b16, research_data):
    cat, dog = (next(research_data.glob(f"imagenet500/{label}_*")) for label in (282, 208))
    both = np.hstack([Image.open(path).convert("RGB").resize((224, 224)) for path in (cat, dog)])
    for label, side in (("tiger cat", slice(0, 7)), ("Labrador retriever", slice(7, 14))):
        relevance = inspection.class_map(vit_b16, both, label)[0]
        assert relevance[:, side].sum() > 0.8 * relevance.sum()


@pytest.mark.any_backend
def test_siglip_from_photos_and_words_to_logits(photos):
    repository, names = PRESETS["siglip_b16"].repository, ["cat", "Cup of coffee", "T-shirt/top"]
    # What SiglipTokenizer gives for "a photo of a NAME.". It needs sentencepiece.
    rows = [
        [262, 266, 1304, 267, 262, 266, 2783, 1],
        [262, 266, 1304, 267, 262, 266, 3064, 267, 1704, 1],
        [262, 266, 1304, 267, 262, 266, 262, 278, 8658, 4059, 1],
    ]
    ids = torch.tensor([row + [1] * (64 - len(row)) for row in rows])
    pictures = [Image.open(path).convert("RGB") for path in photos]
    inputs = transformers.SiglipImageProcessorPil.from_pretrained(repository)(
        pictures, return_tensors="pt"
    )
    with torch.no_grad():
        expected = transformers.SiglipModel.from_pretrained(repository)(ids, **inputs)
    model = zero_shot("siglip_b16", names, "a photo of a {}.")
    close(model.embed(photos), expected.vision_model_output.pooler_output, 1e-3)
    images = np.stack([picture.resize((224, 224), Image.BICUBIC) for picture in pictures])
    close(model.predict_on_batch(images), expected.logits_per_image, 1e-3)
    assert [answer[0][0] for answer in model.classify(photos)] == names[:2]
    headless = {"source": None, "num_classes": 0, "class_names": None, "cosine_head": False}
    assert model.config.replace(**headless) == PRESETS["siglip_b16"].config()


@pytest.mark.any_backend
def test_new_fixed_positions_are_those_that_mae_was_published_with():
    published = ViT.from_preset("mae_b16").get_layer("embedding").positions.table
    new = ViT(positions="fixed", num_layers=1).get_layer("embedding").positions.table
    close(numpy(new), numpy(published))


@pytest.mark.any_backend
def test_the_autoencoders_loss_and_reconstruction(photos):
    peer = transformers.ViTMAEForPreTraining.from_pretrained(PRESETS["mae_b16"].repository)
    model = MaskedAutoencoder.from_preset("mae_b16")
    images = np.stack([Image.open(path).convert("RGB").resize((224, 224)) for path in photos])
    against(peer.eval(), model, images, 1e-3)
