"""Lets `vmap` follow attention, as PyTorch and the Transformers library compute it.

- PyTorch's fused attention has a dropout of its own, which fails under the `vmap` over lanes.
- Transformers looks whether a batch has any padding, and skips the mask if it has none. That is a
  branch on a value, which `vmap` refuses, although the result is the same on both sides of it.
"""

import math
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_WITHOUT_SKIPPING = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


def unfused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `scaled_dot_product_attention` in steps, of which one is an ordinary dropout."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None:
        return functional.dropout(scores.softmax(-1), dropout_p) @ value
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    sees_any = (attn_mask > -math.inf).any(-1, keepdim=True)  # a place that does not gives zeros
    shares = (scores + torch.where(sees_any, attn_mask, 0.0)).softmax(-1)
    return (functional.dropout(shares, dropout_p) @ value) * sees_any


def allow_masks_under_vmap() -> None:
    """If a model has loaded Transformers, make that build the mask wherever it cannot look."""
    if "transformers.masking_utils" in sys.modules:
        _register()


@cache
def _register() -> None:
    from transformers import AttentionMaskInterface

    for attention in ("sdpa", "eager"):
        usual = AttentionMaskInterface()[attention]
        AttentionMaskInterface.register(attention, partial(_mask, usual))


def _mask(usual: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Make an attention mask in the usual way, or without the shortcut if `vmap` refuses that."""
    try:
        return usual(*args, **options)
    except RuntimeError:  # any other fault is raised again below
        return usual(*args, **options | _WITHOUT_SKIPPING)
