"""Losses for a recipe's `loss`: from [tokens, vocabulary] and [tokens] to [tokens]."""

import torch.nn.functional as F
from torch import Tensor


def with_z_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="none") + 1e-4 * logits.logsumexp(-1) ** 2


def less_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The confidence penalty."""
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
    return F.cross_entropy(logits, targets, reduction="none") - 0.1 * entropy
