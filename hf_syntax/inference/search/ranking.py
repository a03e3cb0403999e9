"""Rank and sum the scores of hypotheses within their groups."""

import torch
from torch import Tensor


def sort_by_score(groups: Tensor, scores: Tensor) -> Tensor:
    """Return the indices that sort by ascending group, and within a group by descending score."""
    order = scores.argsort(descending=True, stable=True)
    return order[groups[order].argsort(stable=True)]


def rank_in_groups(sorted_groups: Tensor) -> Tensor:
    """Return the index of each element within its run of equal `sorted_groups`."""
    indices = torch.arange(sorted_groups.shape[0], device=sorted_groups.device)
    return indices - torch.searchsorted(sorted_groups, sorted_groups)


def rank_by_score(groups: Tensor, scores: Tensor) -> Tensor:
    """Return the rank of each score within its group, with 0 for the highest."""
    order = sort_by_score(groups, scores)
    return torch.empty_like(order).index_copy_(0, order, rank_in_groups(groups[order]))


def add_log_probs(totals: Tensor, groups: Tensor, log_probs: Tensor) -> Tensor:
    """Add each of `log_probs` to the element of `totals` at its index in `groups`, in log space."""
    offsets = totals.scatter_reduce(0, groups, log_probs, "amax").nan_to_num(neginf=0.0)
    return (totals - offsets).exp().index_add_(0, groups, (log_probs - offsets[groups]).exp()).log() + offsets
