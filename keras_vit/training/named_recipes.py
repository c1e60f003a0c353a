"""The named recipes."""

from typing import Any

from keras_vit.checkpoints import USUAL_RATES
from keras_vit.config import checks
from keras_vit.data import FixedCrop, Flip, MixUp, PadCrop, RandAugment, RandomCrop, RandomErasing
from keras_vit.optimization import CLIP_NORM, WEIGHT_DECAY
from keras_vit.training.recipe import Recipe

# A preset gives only its architecture. A checkpoint that is given by its path keeps its weights.
_FROM_SCRATCH: dict[str, Any] = {"load_weights": False, "checkpoint_decides": ("load_weights",)}

_FINETUNE = Recipe(
    preset="dinov2_s14",
    probe_first=True,
    epochs=5,
    batch_size=16,
    weight_decay=WEIGHT_DECAY,
    clip_norm=CLIP_NORM,
    warmup=0.1,
    curriculum_fraction=0.6,
    checkpoint_decides=(*USUAL_RATES, "curriculum"),
    **USUAL_RATES,
)

_PAPER_AUGMENT = (RandomCrop(min_area=0.05, antialias=False), Flip())

# Appendix B.1.1 and Table 4.
_PAPER_FINETUNE = Recipe(
    preset="vit_b16_in21k",
    image_size=(384, 384),
    architecture={"crop_fraction": None, "interpolation": "bilinear", "dropout": 0.0},
    steps=20_000,
    batch_size=512,
    device_batch_size=16,
    optimizer="sgd",
    learning_rate=(0.003, 0.01, 0.03, 0.06),
    dev_fraction=0.01,
    warmup=500,
    clip_norm=1.0,
    augment=_PAPER_AUGMENT,
)
_SMALL_RATES = (0.001, 0.003, 0.01, 0.03)

# Appendix B.1 and Table 3. `train` makes a tanh layer of "hidden_dim" as wide as a token.
_PAPER_MODEL = {"activation": "gelu_tanh", "norm_epsilon": 1e-6, "crop_fraction": None}
_PAPER_HEAD = {**_PAPER_MODEL, "pre_logits_dim": "hidden_dim", "head_bias": -10.0}
_PRETRAIN = Recipe(
    **_FROM_SCRATCH,
    image_size=(224, 224),
    architecture={**_PAPER_HEAD, "dropout": 0.1},
    epochs=90,
    batch_size=4096,
    device_batch_size=64,
    learning_rate=1e-3,
    warmup=10_000,
    decay="linear",
    end_learning_rate=1e-5,
    weight_decay=0.03,
    loss="sigmoid",
    augment=_PAPER_AUGMENT,
)
_JFT_RATES = {
    1e-3: ("bit_r50x1", "bit_r50x2"),
    6e-4: ("vit_l32", "bit_r152x1", "bit_r152x2"),
    4e-4: ("vit_l16", "vit_r50_l16"),
    2e-4: ("vit_r50_l32",),
}
_JFT_BY_PRESET: dict[str, dict[str, Any]] = {
    **{name: {"learning_rate": rate} for rate, names in _JFT_RATES.items() for name in names},
    "vit_h14": {"learning_rate": 3e-4, "epochs": 14},
}

_CIFAR = Recipe(
    preset=None,
    **_FROM_SCRATCH,
    image_size=(32, 32),
    architecture={"patch_size": 4, "hidden_dim": 48, "num_layers": 4, "num_heads": 4},
    epochs=40,
    batch_size=128,
    learning_rate=4e-3,
    warmup=0.05,
    weight_decay=0.05,
    augment=(PadCrop(), Flip()),
)

_COMPACT = Recipe(
    preset="vit_compact",
    **_FROM_SCRATCH,
    epochs=50,
    batch_size=128,
    optimizer="muon",
    learning_rate=5e-3,
    warmup=0.03,
    decay="linear",
    weight_decay=0.1,
    label_smoothing=0.1,
    augment=(PadCrop(), Flip(), RandomErasing()),
)
_MUON_FIELDS = ("batch_size", "optimizer", "warmup", "decay", "weight_decay", "clip_norm")

# arXiv 2106.05237. A pre-trained student is fine-tuned. A random one needs a longer schedule.
_DISTILL = _FINETUNE.replace(
    preset="vit_compact",
    probe_first=False,
    curriculum=(),
    curriculum_fraction=0.5,
    epochs=10,
    batch_size=32,
    temperature=2.0,
    augment=(RandomCrop(min_area=0.3), Flip(), MixUp(1.0)),
    by_preset={
        "scratch": {
            **{name: getattr(_COMPACT, name) for name in (*USUAL_RATES, *_MUON_FIELDS)},
            "load_weights": False,
            "steps": 4000,
        }
    },
)

# arXiv 2111.06377, whose learning rate is 1.5e-4 for each 256 images of a batch.
_MAE = Recipe(
    preset="mae_b16",
    epochs=10,
    batch_size=64,
    device_batch_size=16,
    beta_2=0.95,
    learning_rate=3.75e-5,
    warmup=0.05,
    weight_decay=0.05,
    loss="autoencoder",
    mask_rate=0.75,
    augment=(RandomCrop(min_area=0.2), Flip()),
    by_preset={
        "scratch": {
            "load_weights": False,
            "epochs": 100,
            "batch_size": 256,
            "learning_rate": 1.5e-4,
        }
    },
)

_RECIPES = {
    "finetune": _FINETUNE,
    "finetune_lora": _FINETUNE.replace(architecture={"lora_rank": 8}),
    "linear_probe": Recipe(
        preset=_FINETUNE.preset,
        linear_probe=True,
        epochs=20,
        batch_size=64,
        learning_rate=1e-3,
        weight_decay=0.05,
        augment=(),
    ),
    "paper_finetune": _PAPER_FINETUNE,
    "paper_finetune_cifar": _PAPER_FINETUNE.replace(
        steps=10_000, learning_rate=_SMALL_RATES, dev_fraction=0.02
    ),
    "paper_finetune_small": _PAPER_FINETUNE.replace(
        steps=500, learning_rate=_SMALL_RATES, dev_fraction=0.1, warmup=100
    ),
    "paper_finetune_vtab": _PAPER_FINETUNE.replace(
        steps=2500, learning_rate=0.01, warmup=200, augment=(FixedCrop(), Flip())
    ),
    "paper_finetune_best": _PAPER_FINETUNE.replace(
        preset="vit_l16_in21k",
        image_size=512,
        device_batch_size=4,
        averaging=0.9999,
        by_preset={"vit_h14": {"image_size": 518}},
    ),
    "pretrain_imagenet": _PRETRAIN.replace(
        architecture={"head_bias": -6.9},
        epochs=300,
        learning_rate=3e-3,
        decay="cosine",
        end_learning_rate=0.0,
        weight_decay=0.3,
        clip_norm=1.0,
    ),
    "pretrain_imagenet21k": _PRETRAIN,
    "pretrain_jft": _PRETRAIN.replace(
        architecture={"dropout": 0.0},
        epochs=7,
        learning_rate=8e-4,
        weight_decay=0.1,
        by_preset=_JFT_BY_PRESET,
    ),
    # Appendix B.1.2.
    "pretrain_masked": Recipe(
        **_FROM_SCRATCH,
        image_size=(224, 224),
        architecture=_PAPER_MODEL,
        steps=1_000_000,
        batch_size=4096,
        device_batch_size=64,
        learning_rate=2e-4,
        warmup=10_000,
        loss="masked",
        augment=_PAPER_AUGMENT,
    ),
    # arXiv 2205.01580. Its weight decay, 1e-4, is not scaled by the learning rate: here it is 0.1.
    "imagenet_s16": Recipe(
        preset="vit_s16",
        **_FROM_SCRATCH,
        image_size=(224, 224),
        architecture={
            **_PAPER_MODEL,
            "pooling": "average",
            "positions": "sincos",
            "pre_logits_dim": "hidden_dim",
            "interpolation": "bilinear",
            "crop_fraction": 224 / 256,
        },
        epochs=90,
        batch_size=1024,
        device_batch_size=128,
        learning_rate=1e-3,
        warmup=10_000,
        weight_decay=0.1,
        clip_norm=1.0,
        augment=(*_PAPER_AUGMENT, RandAugment(2, 10), MixUp(0.2)),
    ),
    "cifar": _CIFAR,
    "cifar_locality": _CIFAR.replace(architecture={"mlp": "locality"}, curriculum=(16, 20, 24, 28)),
    "cifar_compact": _COMPACT,
    "cifar_masked": _CIFAR.replace(loss="masked", epochs=10),
    "cifar_mae": _CIFAR.replace(loss="autoencoder", mask_rate=0.75, beta_2=0.95, epochs=20),
    "mae": _MAE,
    "distill": _DISTILL,
    # The teacher's logits are for the whole image, so crop only mildly.
    "distill_once": _DISTILL.replace(
        fixed_targets=True, augment=(RandomCrop(min_area=0.6), Flip())
    ),
}
RECIPES = {name: recipe.replace(adapt_augment=True) for name, recipe in _RECIPES.items()}


def list_recipes() -> list[str]:
    """Returns the names that `get_recipe` and `train` take.

    Example:
        >>> list_recipes()[0]
        'finetune'
    """
    return list(RECIPES)


def get_recipe(recipe: str | Recipe = "finetune", **overrides: Any) -> Recipe:
    """Returns a named recipe, with any of its fields changed.

    Example:
        >>> get_recipe("cifar", epochs=10).learning_rate
        0.004
    """
    if not isinstance(recipe, Recipe):
        recipe = RECIPES[checks.choice("recipe", recipe, RECIPES)]
    return recipe.replace(**overrides)
