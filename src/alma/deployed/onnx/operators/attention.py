"""Attention as one operator. Most exporters write it out as products and a softmax."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
) -> Tensor:
    """It keeps no cache of past keys, since an autoencoder reads its input whole."""
    is_packed = query.ndim == 3
    if is_packed:
        query = _by_head(query, q_num_heads)
        key = _by_head(key, kv_num_heads)
        value = _by_head(value, kv_num_heads)
    sharing = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(sharing, 1)
    value = value.repeat_interleave(sharing, 1)
    scores = query @ key.transpose(-1, -2) * (scale or query.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    output = _weights(scores, mask, is_causal) @ value
    if is_packed:
        return output.transpose(1, 2).flatten(2)
    return output


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def _weights(scores: Tensor, mask: Tensor | None, is_causal: int) -> Tensor:
    bias = torch.zeros(scores.shape[-2:], dtype=scores.dtype, device=scores.device)
    if is_causal:
        bias = torch.full_like(bias, -math.inf).triu(1)
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -math.inf)
        bias = bias + functional.pad(mask, (0, bias.shape[-1] - mask.shape[-1]), value=-math.inf)
    # A query that may see no key gives zeros.
    is_blind = bias.isneginf().all(-1, keepdim=True)
    return torch.softmax(scores + bias.masked_fill(is_blind, 0), -1) * ~is_blind


def projected_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float | None = None,
    mask_filter_value: float = -10000.0,
) -> Tensor:
    """ONNX Runtime's fused self-attention, without a mask."""
    projected = x @ weight
    if bias is not None:
        projected = projected + bias
    query, key, value = projected.split(qkv_hidden_sizes or weight.shape[1] // 3, -1)
    return attention(
        query,
        key,
        value,
        is_causal=unidirectional,
        q_num_heads=num_heads,
        kv_num_heads=num_heads,
        scale=scale,
    )


OPERATORS: dict[str, Callable[..., Any]] = {
    "Attention": attention,
    "com.microsoft.Attention": projected_attention,
}
