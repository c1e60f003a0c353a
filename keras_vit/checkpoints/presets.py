"""The presets: one row of data for each."""

import dataclasses
import functools
from collections.abc import Mapping
from importlib import resources
from typing import Any

from keras_vit.checkpoints.families import (
    CLIP_STATISTICS,
    IMAGENET_STATISTICS,
    RATES,
    RESIZING,
    TRAITS,
    USUAL_RATES,
)
from keras_vit.config import BiTConfig, ModelConfig, ViTConfig

SIZES = {
    "ti": {"hidden_dim": 192, "num_layers": 12, "num_heads": 3},
    "s": {"hidden_dim": 384, "num_layers": 12, "num_heads": 6},
    "b": {"hidden_dim": 768, "num_layers": 12, "num_heads": 12},
    "l": {"hidden_dim": 1024, "num_layers": 24, "num_heads": 16},
    "h": {"hidden_dim": 1280, "num_layers": 32, "num_heads": 16},
    "g": {"hidden_dim": 1536, "num_layers": 40, "num_heads": 24},
    "so400m": {"hidden_dim": 1152, "num_layers": 27, "num_heads": 16, "mlp_dim": 4304},
}
SIZE_WORDS = {"ti": "tiny", "s": "small", "b": "base", "l": "large", "h": "huge", "g": "giant"}
STEMS = {"r": (), "r26": (2, 2, 2, 2), "r50": (3, 4, 6, 3), "r50_16": (3, 4, 9)}
BIT_DEPTHS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3), 200: (3, 24, 36, 3)}

# Where each library's arithmetic differs from the config's defaults.
NUMERICS: dict[str, dict[str, Any]] = {
    "google": {"activation": "gelu_tanh"},
    "timm": {"position_resize": "bicubic_antialias", "interpolation": "bicubic"},
    "transformers": {"position_resize": "bicubic", "norm_epsilon": 1e-12},
}
TIMM_STEM = {"norm_epsilon": 1e-5, "kernel_epsilon": 1e-8, "kernel_epsilon_on": "variance"}

# Commits whose files have been read. The other repositories are read at their head.
_REVISIONS = {
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
    "google/vit-base-patch16-224-in21k": "b4569560a39a0f1af58e3ddaf17facf20ab919b0",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-with-registers-small": "0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k": "7d3afdd0cf93ad84d986eb2d6bcc5812ebd0b106",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "facebook/vit-mae-base": "25b184bea5538bf5c4c852c79d221195fdd2778d",
}


@functools.cache
def imagenet_classes() -> tuple[str, ...]:
    """Returns the names of ImageNet's 1,000 classes, as WordNet gives them."""
    file = resources.files("keras_vit.checkpoints") / "imagenet_classes.txt"
    return tuple(file.read_text(encoding="utf-8").splitlines())


@functools.cache
def imagenet_wordnet_ids() -> tuple[str, ...]:
    """Returns those classes' ids, such as "n01440764", which name ImageNet's folders."""
    file = resources.files("keras_vit.checkpoints") / "imagenet_wordnet_ids.txt"
    return tuple(file.read_text(encoding="utf-8").split())


@dataclasses.dataclass(frozen=True)
class Preset:
    """An architecture with its preprocessing, and where its weights are, if it has any.

    `top1` is a published ImageNet accuracy in percent; docs/models.md names the sources.
    """

    settings: Mapping[str, Any]
    repository: str | None = None
    top1: float | None = None
    config_class: type[ModelConfig] = ViTConfig
    family: str = "vit"
    licence: str = "Apache-2.0"

    @property
    def address(self) -> str | None:
        """The weights on the hub, at the pinned revision if there is one."""
        if self.repository is None:
            return None
        revision = _REVISIONS.get(self.repository)
        return f"hf://{self.repository}" + (f"@{revision}" if revision else "")

    def config(self) -> ModelConfig:
        """Returns the architecture without a download."""
        config = self.config_class(**self.settings, family=self.repository and self.family)
        if self.repository and config.num_classes == 1000:
            return config.replace(class_names=imagenet_classes())
        return config


_ARCHITECTURES: dict[str, dict[str, Any]] = {
    **{
        f"{size}{patch}": {**SIZES[size], "patch_size": patch}
        for size, patches in {"ti": [16], "s": [32, 16], "b": [32, 16, 8], "l": [32, 16]}.items()
        for patch in patches
    },
    "h14": {**SIZES["h"], "patch_size": 14},
    "r_ti16": {**SIZES["ti"], "stem": {"depths": STEMS["r"]}, "patch_size": 8},
    "r26_s32": {**SIZES["s"], "stem": {"depths": STEMS["r26"]}},
    "r26_b32": {**SIZES["b"], "stem": {"depths": STEMS["r26"]}},
    "r50_b32": {**SIZES["b"], "stem": {"depths": STEMS["r50"]}},
    "r50_b16": {**SIZES["b"], "stem": {"depths": STEMS["r50_16"]}},
    "r50_l32": {**SIZES["l"], "stem": {"depths": STEMS["r50"]}},
    "r50_l16": {**SIZES["l"], "stem": {"depths": STEMS["r50_16"]}},
}


# For training from scratch on small images. benchmarks/compact.py measures each choice.
_COMPACT = {
    "image_size": 32,
    "stem": {"stages": ((32,), (64, 64), (128,))},
    "patch_size": 2,
    "hidden_dim": 128,
    "num_layers": 3,
    "num_heads": 4,
    "mlp_dim": 256,
    "pooling": "average",
}


def _vit(architecture: str, repository: str | None = None, top1: float | None = None) -> Preset:
    """Describes a ViT. A repository's name gives its library, its resolution and its head."""
    settings = dict(_ARCHITECTURES[architecture])
    if repository is None:
        return Preset(settings | NUMERICS["google"])
    settings["image_size"] = size = 384 if "384" in repository else 224
    if repository.endswith("in21k"):
        settings["num_classes"] = 21_843 if "augreg" in repository else 0
    if repository.startswith("google/"):
        return Preset(settings | NUMERICS["transformers"], repository, top1)
    if "stem" in settings:
        settings["stem"] = settings["stem"] | TIMM_STEM
    settings["crop_fraction"] = 0.9 if size == 224 else 1.0
    return Preset(settings | NUMERICS["timm"], repository, top1)


def _augreg(name: str, timm_name: str, top1_by_size: dict[int, float]) -> dict[str, Preset]:
    """The checkpoints of "How to train your ViT?" (arXiv 2106.10270) for one architecture."""
    architecture = name.removesuffix("_augreg")
    rows = {}
    for size, top1 in top1_by_size.items():
        repository = f"timm/vit_{timm_name}_{size}.augreg_in21k_ft_in1k"
        rows[f"vit_{name}" + ("" if size == 224 else "_384")] = _vit(architecture, repository, top1)
    rows[f"vit_{name}_in21k"] = _vit(architecture, f"timm/vit_{timm_name}_224.augreg_in21k")
    return rows


def _backbone(family: str, size: str, patch: int, repository: str, **settings: Any) -> Preset:
    """Describes a checkpoint without a head, as transformers saves it."""
    defaults = {"patch_size": patch, "num_classes": 0, "position_resize": "bicubic"}
    licence = {"clip": "MIT", "dinov3": "DINOv3 License", "mae": "CC-BY-NC-4.0"}.get(family)
    settings = SIZES[size] | defaults | TRAITS.get(family, {}) | settings
    return Preset(settings, repository, family=family, licence=licence or Preset.licence)


def _dinov2(size: str, registers: int = 0) -> Preset:
    settings: dict[str, Any] = {"layer_scale": 1.0, "registers": registers, **IMAGENET_STATISTICS}
    settings |= RESIZING["dinov2"]
    if size == "g":
        settings |= {"mlp": "swiglu", "mlp_dim": 4096}
    if registers:
        settings["position_resize"] = "bicubic_antialias"
    repository = f"facebook/dinov2-{'with-registers-' if registers else ''}{SIZE_WORDS[size]}"
    return _backbone("dinov2", size, 14, repository, **settings)


def _dinov3(size: str, suffix: str = "", **settings: Any) -> Preset:
    repository = f"facebook/dinov3-vit{size}16{suffix}-pretrain-lvd1689m"
    settings |= {"layer_scale": 1.0, "registers": 4, **IMAGENET_STATISTICS}
    return _backbone("dinov3", size, 16, repository, **settings)


def _siglip(series: str, size: str, patch: int, sides: tuple[int, ...]) -> dict[str, Preset]:
    """The bare name is the smallest resolution."""
    interpolation = "bicubic" if series == "siglip" else "bilinear"
    rows = {}
    for side in sides:
        repository = f"google/{series}-{SIZE_WORDS.get(size, size)}-patch{patch}-{side}"
        settings = {"image_size": side, "activation": "gelu_tanh", "interpolation": interpolation}
        name = f"{series}_{size}{patch}" + ("" if side == sides[0] else f"_{side}")
        rows[name] = _backbone("siglip", size, patch, repository, **settings)
    return rows


def _clip(size: str, patch: int, projection: int, side: int = 224) -> Preset:
    repository = f"openai/clip-vit-{SIZE_WORDS[size]}-patch{patch}"
    if side != 224:
        repository += f"-{side}"
    settings = {"projection_dim": projection, "activation": "quick_gelu", **CLIP_STATISTICS}
    settings |= {"image_size": side, **RESIZING["clip"]}
    return _backbone("clip", size, patch, repository, **settings)


def _mae(size: str, patch: int) -> Preset:
    repository = f"facebook/vit-mae-{SIZE_WORDS[size]}"
    return _backbone("mae", size, patch, repository, norm_epsilon=1e-12, **IMAGENET_STATISTICS)


def _deit(size: str, top1: float, is_distilled: bool = False) -> Preset:
    suffix = "_distilled" if is_distilled else ""
    repository = f"timm/deit_{SIZE_WORDS[size]}{suffix}_patch16_224.fb_in1k"
    settings = SIZES[size] | NUMERICS["timm"] | IMAGENET_STATISTICS | {"crop_fraction": 0.9}
    if is_distilled:
        settings |= {"distillation_token": True, "pooling": "distilled"}
    return Preset(settings, repository, top1, family="deit")


def _deit3(size: str, patch: int, top1: float) -> Preset:
    repository = f"timm/deit3_{SIZE_WORDS[size]}_patch{patch}_224.fb_in22k_ft_in1k"
    settings = SIZES[size] | NUMERICS["timm"] | IMAGENET_STATISTICS
    settings |= {"patch_size": patch, "layer_scale": 1e-6, "crop_fraction": 1.0}
    return Preset(settings, repository, top1, family="deit")


def _bit(depth: int, factor: int) -> Preset:
    return Preset({"depths": BIT_DEPTHS[depth], "width": 64 * factor}, config_class=BiTConfig)


# A bare name is the ImageNet-1k classifier at 224, or the nearest checkpoint that exists.
PRESETS: dict[str, Preset] = {
    **_augreg("ti16", "tiny_patch16", {224: 75.5, 384: 78.4}),
    **_augreg("s32", "small_patch32", {224: 76.0, 384: 80.5}),
    **_augreg("s16", "small_patch16", {224: 81.4, 384: 83.8}),
    "vit_b32": _vit("b32", "timm/vit_base_patch32_224.augreg_in21k_ft_in1k", 80.7),
    "vit_b32_384": _vit("b32", "google/vit-base-patch32-384", 81.7),
    "vit_b32_in21k": _vit("b32", "google/vit-base-patch32-224-in21k"),
    **_augreg("b32_augreg", "base_patch32", {224: 80.7, 384: 83.4}),
    "vit_b16": _vit("b16", "google/vit-base-patch16-224", 81.8),
    "vit_b16_384": _vit("b16", "google/vit-base-patch16-384", 84.2),
    "vit_b16_in21k": _vit("b16", "google/vit-base-patch16-224-in21k"),
    **_augreg("b16_augreg", "base_patch16", {224: 84.5, 384: 86.0}),
    **_augreg("b8", "base_patch8", {224: 85.8}),
    "vit_l32": _vit("l32", "google/vit-large-patch32-384", 81.5),
    "vit_l32_384": _vit("l32", "google/vit-large-patch32-384", 81.5),
    "vit_l32_in21k": _vit("l32", "google/vit-large-patch32-224-in21k"),
    "vit_l16": _vit("l16", "google/vit-large-patch16-224", 83.1),
    "vit_l16_384": _vit("l16", "google/vit-large-patch16-384", 85.2),
    "vit_l16_in21k": _vit("l16", "google/vit-large-patch16-224-in21k"),
    **_augreg("l16_augreg", "large_patch16", {224: 85.9, 384: 87.1}),
    "vit_h14": _vit("h14", "google/vit-huge-patch14-224-in21k"),
    "vit_h14_in21k": _vit("h14", "google/vit-huge-patch14-224-in21k"),
    **_augreg("r_ti16", "tiny_r_s16_p8", {224: 71.8, 384: 76.0}),
    **_augreg("r26_s32", "small_r26_s32", {224: 81.8, 384: 84.1}),
    "vit_r26_b32": _vit("r26_b32"),
    "vit_r50_b32": _vit("r50_b32"),
    "vit_r50_b16": _vit("r50_b16", "timm/vit_base_r50_s16_384.orig_in21k_ft_in1k", 85.0),
    "vit_r50_b16_384": _vit("r50_b16", "timm/vit_base_r50_s16_384.orig_in21k_ft_in1k", 85.0),
    "vit_r50_b16_in21k": _vit("r50_b16", "timm/vit_base_r50_s16_224.orig_in21k"),
    **_augreg("r50_l32", "large_r50_s32", {224: 84.4, 384: 86.2}),
    "vit_r50_l16": _vit("r50_l16"),
    **{f"dinov2_{size}14": _dinov2(size) for size in "sblg"},
    **{f"dinov2_reg_{size}14": _dinov2(size, registers=4) for size in "sblg"},
    **{f"dinov3_{size}16": _dinov3(size) for size in "sbl"},
    "dinov3_s16_plus": _dinov3("s", "plus", mlp="swiglu", activation="silu"),
    "dinov3_h16_plus": _dinov3("h", "plus", mlp="swiglu", activation="silu", num_heads=20),
    **_siglip("siglip", "b", 16, (224, 256, 384, 512)),
    **_siglip("siglip", "l", 16, (256, 384)),
    **_siglip("siglip", "so400m", 14, (224,)),
    **_siglip("siglip2", "b", 32, (256,)),
    **_siglip("siglip2", "b", 16, (224, 256, 384, 512)),
    **_siglip("siglip2", "l", 16, (256, 384, 512)),
    **_siglip("siglip2", "so400m", 14, (224,)),
    **_siglip("siglip2", "so400m", 16, (256, 384, 512)),
    "clip_b32": _clip("b", 32, 512),
    "clip_b16": _clip("b", 16, 512),
    "clip_l14": _clip("l", 14, 768),
    "clip_l14_336": _clip("l", 14, 768, 336),
    "deit_ti16": _deit("ti", 72.2),
    "deit_s16": _deit("s", 79.9),
    "deit_b16": _deit("b", 81.8),
    "deit_ti16_distilled": _deit("ti", 74.5, is_distilled=True),
    "deit_s16_distilled": _deit("s", 81.2, is_distilled=True),
    "deit_b16_distilled": _deit("b", 83.4, is_distilled=True),
    "deit3_s16": _deit3("s", 16, 83.1),
    "deit3_b16": _deit3("b", 16, 85.7),
    "deit3_l16": _deit3("l", 16, 87.0),
    "deit3_h14": _deit3("h", 14, 87.2),
    "mae_b16": _mae("b", 16),
    "mae_l16": _mae("l", 16),
    "mae_h14": _mae("h", 14),
    "vit_compact": Preset(_COMPACT),
    "bit_r50x1": Preset(
        RESIZING["bit"] | {"kernel_epsilon": 1e-8},
        "google/bit-50",
        80.4,
        BiTConfig,
        "bit",
    ),
    **{
        f"bit_r{depth}x{factor}": _bit(depth, factor)
        for depth, factors in {50: [2, 3], 101: [1, 3], 152: [1, 2, 4], 200: [3]}.items()
        for factor in factors
    },
}


def fine_tuning_rates(config: ModelConfig) -> dict[str, float]:
    """Returns the rates that suit the checkpoint that a model's weights came from."""
    # A model of format 1 may name its preset or its repository, but not its family.
    row = preset_of(config)
    return RATES.get(config.family or (row.family if row else ""), USUAL_RATES)


def preset_of(config: ModelConfig) -> Preset | None:
    """Returns the row of the checkpoint that a model's weights came from, if it has one."""
    source = (config.source or "").partition("@")[0]
    rows = (row for name, row in PRESETS.items() if source in (name, f"hf://{row.repository}"))
    return next(rows, None)


def list_presets() -> list[str]:
    """Returns the names that `from_preset` takes. Those that start with "bit" are `BiT`'s.

    Example:
        >>> "vit_b16" in list_presets()
        True
    """
    return list(PRESETS)
