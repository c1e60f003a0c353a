import json
import math

import pytest

from keras_vit import data, training
from keras_vit.training import Recipe, WarmupDecay, get_recipe
from keras_vit.training.build import choose_procedure, starting_model
from keras_vit.training.recipe import for_preset
from tests.helpers import numpy, tiny


def config_at_the_start(start, dataset, recipe):
    return starting_model(start, dataset, recipe, choose_procedure(start, dataset, recipe)).config


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {0: 0, 5: 0.05, 10: 0.1, 35: 0.05 * (1 + math.sqrt(0.5)), 60: 0.05, 110: 0, 200: 0}),
        ({"decay": "linear", "end_learning_rate": 0.02}, {5: 0.05, 35: 0.08, 110: 0.02}),
        ({"decay": "constant"}, {1: 0.01, 110: 0.1}),
    ],
)
def test_schedules_give_values_worked_out_by_formula(options, expected):
    schedule = WarmupDecay(0.1, 110, 10, **options)
    schedule = WarmupDecay.from_config(schedule.get_config())
    found = {step: float(numpy(schedule(step))) for step in expected}
    assert found == pytest.approx(expected, abs=1e-7)


@pytest.mark.any_backend
class TestRecipes:
    @pytest.mark.parametrize("name", training.list_recipes())
    def test_a_recipe_is_plain_data(self, name):
        recipe = get_recipe(name)
        assert Recipe(**json.loads(json.dumps(recipe.to_dict()))) == recipe
        assert f"batch_size = {recipe.batch_size}" in str(recipe).splitlines()

    @pytest.mark.parametrize(
        ("name", "preset", "row"),
        [
            ("pretrain_jft", "vit_b32", (7, 8e-4, "linear", 0.1, 0, None)),
            ("pretrain_jft", "vit_l16_in21k", (7, 4e-4, "linear", 0.1, 0, None)),
            ("pretrain_jft", "vit_h14", (14, 3e-4, "linear", 0.1, 0, None)),
            ("pretrain_jft", "vit_r50_l32", (7, 2e-4, "linear", 0.1, 0, None)),
            ("pretrain_jft", "bit_r152x2", (7, 6e-4, "linear", 0.1, 0, None)),
            ("pretrain_imagenet21k", "vit_l16", (90, 1e-3, "linear", 0.03, 0.1, None)),
            ("pretrain_imagenet", "vit_b16", (300, 3e-3, "cosine", 0.3, 0.1, 1)),
        ],
    )
    def test_pre_training_follows_table_3(self, name, preset, row):
        r = for_preset(get_recipe(name), preset)
        dropout = r.architecture["dropout"]
        assert (r.epochs, r.learning_rate, r.decay, r.weight_decay, dropout, r.clip_norm) == row
        assert (r.batch_size, r.warmup, r.loss) == (4096, 10_000, "sigmoid")

    def test_overrides_win(self):
        recipe = for_preset(get_recipe("pretrain_jft", learning_rate=0.5, steps=9), "vit_h14")
        assert (recipe.learning_rate, recipe.epochs, recipe.steps) == (0.5, None, 9)
        recipe = get_recipe("cifar_locality", architecture={"dropout": 0.1})
        assert recipe.architecture["mlp"] == "locality" and recipe.architecture["dropout"] == 0.1
        assert get_recipe(batch_size=510, device_batch_size=128).accumulation == 5

    def test_recipes_build_their_models(self):
        def config(name, preset=None, **architecture):
            recipe = get_recipe(name, architecture=architecture)
            return config_at_the_start(preset, data.load(), recipe)

        small = config("cifar")
        assert (small.patch_size, small.hidden_dim, small.num_layers, small.mlp_dim) == (
            4,
            48,
            4,
            192,
        )
        s16 = config("imagenet_s16", num_layers=1)
        assert (s16.pooling, s16.positions, s16.pre_logits_dim) == ("average", "sincos", 384)
        assert config("pretrain_imagenet21k", "bit_r50x1", depths=[1]).head_bias == -10
        assert config("pretrain_masked", "vit_ti16", num_layers=1).num_classes == 0

    def test_fine_tuning_drops_a_pre_training_head(self, tmp_path):
        sample, path = data.load(), tmp_path / "model.keras"
        tiny(class_names=sample.class_names, pre_logits_dim=8, dropout=0.1).save(path)
        config = config_at_the_start(path, sample, get_recipe("paper_finetune", image_size=32))
        assert (config.pre_logits_dim, config.dropout) == (None, 0)

    def test_mistakes_are_explained(self):
        with pytest.raises(ValueError, match="Did you mean 'finetune'"):
            get_recipe("fine-tune")
        with pytest.raises(TypeError, match="Did you mean 'learning_rate'"):
            get_recipe(learning_rat=1)
        with pytest.raises(ValueError, match="`epochs` must be an integer of at least 1"):
            get_recipe(epochs=0)
        with pytest.raises(ValueError, match="sweeps the rates"):
            get_recipe("paper_finetune").make_optimizer(10)
