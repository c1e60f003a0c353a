"""`zero_shot` against transformers' models of images and text."""

import json
import sys

import keras
import numpy as np
import pytest
import tokenizers
import torch

import keras_vit
from keras_vit.cli import main
from tests.checkpoints import peers
from tests.helpers import close, colour_folder, pixels, tiny

WORDS = ["a", "photo", "of", ".", "red", "green", "blue", "dark", "sky", "{x}"]


def with_words(family, folder):
    """Returns the model, and a function that tokenises as its own processor does."""
    model, is_clip = peers.saved(family, folder), family == "clip"
    vocabulary = {word: index for index, word in enumerate(["?", "</s>", "<s>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary | {"<end>": 39}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    marks = [("<s>", 2), ("<end>", 39), ("</s>", 1)]
    form = "<s> $A <end>" if is_clip else "$A </s>"
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(form, None, marks)
    tokenizer.save(str(folder / "tokenizer.json"))

    def ids(texts):
        rows = [[vocabulary[word] for word in text.split()] for text in texts]
        rows = [[2, *row, 39] if is_clip else row for row in rows]
        return torch.tensor([row + [1] * (10 - len(row)) for row in rows])

    return model, ids


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_the_logits_are_transformers(family, tmp_path):
    theirs, ids = with_words(family, tmp_path)
    model = keras_vit.zero_shot(tmp_path, ["Red", "dark_blue sky"], "photo of {}")
    texts = ids(["photo of red", "photo of dark blue sky"])
    with torch.no_grad():
        expected = theirs(texts, peers.normalized(pixels(), model.config)).logits_per_image
    close(model.predict_on_batch(pixels()), expected, 1e-4)
    model.save(tmp_path / "a.keras")
    copy = keras.models.load_model(tmp_path / "a.keras")
    close(copy.predict_on_batch(pixels()), expected, 1e-4)
    assert copy.class_names == ["Red", "dark_blue sky"] and type(copy) is keras_vit.ViT
    plain = copy.reconfigure(num_classes=2)
    assert copy.count_params() == plain.count_params() and not plain.config.cosine_head


@pytest.mark.any_backend
class TestUse:
    def test_a_class_gets_the_mean_direction_of_its_sentences(self, tmp_path):
        theirs, ids = with_words("clip", tmp_path)
        model = keras_vit.zero_shot(tmp_path, ["red", "blue"], ["a {}", "{} photo ."])
        texts = ids(["a red", "red photo .", "a blue", "blue photo ."])
        with torch.no_grad():
            found = theirs(texts, peers.normalized(pixels(), model.config))
            means = torch.nn.functional.normalize(found.text_embeds.reshape(2, 2, -1).mean(1))
            close(model(pixels()), found.image_embeds @ means.T * theirs.logit_scale.exp(), 1e-4)

    def test_the_commands(self, tmp_path, capsys):
        with_words("siglip", folder := tmp_path / "siglip")
        photos = colour_folder(tmp_path / "photos", 2)
        model = keras_vit.zero_shot(folder, ["blue", "green", "red"])
        files = sorted(photos.glob("*/*"))
        said = [answer[0][0] for answer in model.classify(files)]
        capsys.readouterr()
        assert (
            main(["predict", str(folder), str(photos), "--json", "--classes", *model.class_names])
            == 0
        )
        lines = capsys.readouterr().out.splitlines()
        assert all(
            f'"{name}"' in line.split("}")[0] for name, line in zip(said, lines, strict=True)
        )
        assert main(["evaluate", str(folder), str(photos), "--zero-shot", "--json"]) == 0
        right = np.mean([name == file.parent.name for name, file in zip(said, files, strict=True)])
        assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(right)

    @pytest.mark.parametrize(
        ("names", "options", "message"),
        [
            (["red"], {}, "two names or more"),
            (["red", " "], {}, "blank"),
            ("red blue", {}, "list of names"),
            (["red", "blue"], {"templates": ["a photo"]}, "needs {} for the name"),
            (["red", "RED"], {}, "'red' and 'RED' as the same words"),
            (["red", "blue " * 9], {}, "has 16 tokens.*reads 10"),
            (["red"], {"multi_label": True}, "use SigLIP"),
        ],
    )
    def test_bad_words_are_refused(self, names, options, message, tmp_path):
        with_words("clip", tmp_path)
        with pytest.raises(ValueError, match=message):
            keras_vit.zero_shot(tmp_path, names, **options)

    def test_what_cannot_read_words_says_so(self, tmp_path, monkeypatch):
        peers.saved("siglip_vision", tmp_path / "vision")
        tiny().save(tmp_path / "a.keras")
        for preset in ("vit_b16", tmp_path / "vision", tmp_path / "a.keras"):
            with pytest.raises(ValueError, match="has no text tower"):
                keras_vit.zero_shot(preset, ["a", "b"])
        peers.saved("siglip", tmp_path)
        with pytest.raises(FileNotFoundError, match="no tokenizer.json"):
            keras_vit.zero_shot(tmp_path, ["a", "b"])
        monkeypatch.setitem(sys.modules, "tokenizers", None)
        with pytest.raises(ImportError, match="`text` extra"):
            keras_vit.zero_shot(tmp_path, ["a", "b"])
