"""Checks that weights and optimizer state hold no NaN or infinity."""

from collections.abc import Iterable

import torch

from ftsup.trainer.state.layout import Piece


def checked(pieces: list[Piece], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Those of the pieces' tensors that must be finite."""
    return [
        tensor
        for piece, tensor in zip(pieces, tensors, strict=True)
        if piece.role in ("trained", "weight") and _can_check(tensor)
    ]


def _can_check(tensor: torch.Tensor) -> bool:
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return inexact and tensor.element_size() > 1 and tensor.numel() > 0


def largest_magnitude(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Finite exactly if all the tensors are. It stays on their device, with no synchronisation."""
    return torch.stack([norm.double() for norm in torch._foreach_norm(tensors, torch.inf)]).max()


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    # A sum is several times faster than isfinite(), and can err only by overflowing.
    return all(bool(each.sum().isfinite()) or bool(each.isfinite().all()) for each in tensors)
