"""The same arithmetic as elsewhere, arranged for PyTorch in bfloat16 on a CPU.

Casting a kernel and laying it out for oneDNN takes a fifth of a product's time, so inference
keeps the result. That adds half as much memory again as the weights have.
"""

import functools
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from keras_vit.backend.primitives import Tensor


class _Packed(NamedTuple):
    version: int
    sample: Tensor  # Not every write to a tensor counts as a version.
    kernel: Tensor


_packed = WeakIdKeyDictionary()


@functools.cache
def _has_kernels() -> bool:
    """They are those of `torch.compile`, and private. Without them the plain product runs."""
    names = ("_is_mkldnn_bf16_supported", "_reorder_linear_weight", "_linear_pointwise")
    has_all = all(hasattr(torch.ops.mkldnn, name) for name in names)
    return has_all and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def suits(x: Tensor) -> bool:
    """Whether this is bfloat16 on a CPU, and is being computed rather than traced."""
    return x.dtype == torch.bfloat16 and x.is_cpu and not torch.compiler.is_compiling()


def can_pack(matrix: Tensor, kernel: Tensor) -> bool:
    """Whether `packed_linear` applies. A kernel that is being trained loses its copy."""
    if not suits(matrix) or not isinstance(kernel, torch.nn.Parameter):
        return False
    if torch.is_grad_enabled():
        _packed.pop(kernel, None)
        return False
    return _has_kernels()


def packed_linear(matrix: Tensor, kernel: Tensor, bias: Tensor, gelu: str | None) -> Tensor:
    """`matrix·kernel + bias`, and then the "none" or the "tanh" approximation of a GELU, if any."""
    kept, sample = _packed.get(kernel), kernel[::61, ::53]
    if kept is None or kept.version != kernel._version or not torch.equal(kept.sample, sample):
        laid_out = torch.ops.mkldnn._reorder_linear_weight(kernel.bfloat16().T, len(matrix))
        kept = _packed[kernel] = _Packed(kernel._version, sample.clone(), laid_out)
    bias = None if bias is None else bias.bfloat16()
    activation = "gelu" if gelu else "none"
    return torch.ops.mkldnn._linear_pointwise(matrix, kept.kernel, bias, activation, [], gelu or "")


def attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """With a few hundred tokens, plain products train faster than the fused kernel."""
    q, k, v = (x.transpose(1, 2) for x in (queries * queries.shape[-1] ** -0.5, keys, values))
    logits = q @ k.contiguous().mT
    return (torch.softmax(logits if bias is None else logits + bias, -1) @ v).transpose(1, 2)
