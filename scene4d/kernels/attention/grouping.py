"""The layouts of attention: packed tokens [batch, time, camera, token], and the groups in which they attend."""

from collections.abc import Sequence

import torch
from torch import Tensor

QUERY_BLOCK_SIZE = 128  # queries per Triton program; each head's log-sum-exp buffer is padded to a multiple of it


def get_group_shape(qkv_shape: torch.Size, grouping: str) -> tuple[int, int]:
    """Return the number of groups that attend separately, and the number of tokens in each."""
    batch_size, time_count, camera_count, token_count = qkv_shape[:4]
    if grouping == "image":
        return batch_size * time_count * camera_count, token_count
    if grouping == "view":
        return batch_size * time_count, camera_count * token_count
    return batch_size * camera_count, time_count * token_count


def get_image_stride(qkv_shape: Sequence[int], grouping: str) -> int:
    """Return the stride, in images of the packed layout, between consecutive images of a group."""
    return qkv_shape[2] if grouping == "time" else 1


def ungroup_tokens(grouped: Tensor, qkv_shape: torch.Size, grouping: str) -> Tensor:
    """Convert [group, token, heads, dim] to [batch, time, camera, token, heads * dim]."""
    batch_size, time_count, camera_count, token_count, _, head_count, head_dim = qkv_shape
    width = head_count * head_dim
    if grouping == "time":
        return grouped.reshape(batch_size, camera_count, time_count, token_count, width).transpose(1, 2).contiguous()
    return grouped.reshape(batch_size, time_count, camera_count, token_count, width)
