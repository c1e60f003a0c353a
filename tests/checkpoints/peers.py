"""Tiny models of each family, built by transformers and by timm."""

import functools
import sys
from unittest import mock

import torch
import transformers as hf

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
SMALL |= {"image_size": 16}
DENSE = SMALL | {"intermediate_size": 24}
TEXT = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 40}
TEXT |= {"intermediate_size": 20, "max_position_embeddings": 10}
SIGLIP = hf.SiglipConfig(vision_config=DENSE, text_config=TEXT | {"projection_size": 16})
CLIP = hf.CLIPConfig(vision_config=DENSE, text_config=TEXT | {"eos_token_id": 39}, projection_dim=8)
MAE = hf.ViTMAEConfig(**DENSE, mask_ratio=0.0, decoder_num_hidden_layers=1, decoder_hidden_size=16)
GIANT = {"use_swiglu_ffn": True, "mlp_ratio": 3}

# A class, and its config.
FAMILIES = {
    "vit": (hf.ViTForImageClassification, hf.ViTConfig(**DENSE, id2label=dict(enumerate("abc")))),
    "vit_backbone": (hf.ViTModel, hf.ViTConfig(**DENSE)),
    "siglip": (hf.SiglipModel, SIGLIP),
    "siglip_vision": (hf.SiglipVisionModel, SIGLIP.vision_config),
    "siglip_classifier": (hf.SiglipForImageClassification, SIGLIP),
    "clip": (hf.CLIPModel, CLIP),
    "clip_vision": (hf.CLIPVisionModel, CLIP.vision_config),
    "clip_projection": (hf.CLIPVisionModelWithProjection, CLIP.vision_config),
    "clip_classifier": (hf.CLIPForImageClassification, CLIP),
    "dinov2_giant": (hf.Dinov2ForImageClassification, hf.Dinov2Config(**SMALL, **GIANT)),
    "dinov2_registers": (
        hf.Dinov2WithRegistersForImageClassification,
        hf.Dinov2WithRegistersConfig(**SMALL, num_register_tokens=3),
    ),
    "dinov3": (hf.DINOv3ViTModel, hf.DINOv3ViTConfig(**DENSE, use_gated_mlp=True)),
    "dinov3_plus": (
        hf.DINOv3ViTModel,
        hf.DINOv3ViTConfig(**DENSE, num_register_tokens=2, use_gated_mlp=True, hidden_act="silu"),
    ),
    "deit": (hf.DeiTForImageClassification, hf.DeiTConfig(**DENSE)),
    "deit_distilled": (hf.DeiTForImageClassificationWithTeacher, hf.DeiTConfig(**DENSE)),
    "mae": (hf.ViTMAEForPreTraining, MAE),
}


def randomized(model):
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_("norm" in name and name.endswith("weight"), 0.25)
    return model.eval()


def saved(family, folder):
    kind, config = FAMILIES[family]
    model = randomized(kind(config))
    model.save_pretrained(folder)
    return model


def normalized(images, config):
    pixels = (images / 255 - config.mean) / config.std
    return torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2)


@torch.no_grad()
def outputs(model, inputs):
    """The logits of one of transformers' models, or else its features for an image."""
    name, resize = type(model).__name__, {"interpolate_pos_encoding": True}
    is_own_size = list(inputs.shape[2:]) == getattr(model.config, "image_size", None)
    options = {} if is_own_size or name.lower().startswith(("dino", "bit", "timm")) else resize
    if hasattr(model, "get_image_features"):
        return model.get_image_features(inputs, **options).pooler_output
    if name in ("ViTMAEForPreTraining", "ViTModel"):
        return getattr(model, "vit", model)(inputs, **options).last_hidden_state[:, 0]
    found = model(inputs, **options)
    return next(found[key] for key in ("logits", "image_embeds", "pooler_output") if key in found)


@functools.cache
def import_timm():
    """timm imports torchvision for its transforms, which these tests do not call."""
    parts = ["", ".models", ".models.feature_extraction", ".ops", ".ops.misc", ".datasets"]
    names = [f"torchvision{part}" for part in [*parts, ".transforms", ".transforms.functional"]]
    stand_in = mock.MagicMock(FrozenBatchNorm2d=type("Frozen", (), {}))
    sys.modules.update(dict.fromkeys(names, stand_in))
    try:
        import timm
    finally:
        for name in names:
            del sys.modules[name]
    return timm
