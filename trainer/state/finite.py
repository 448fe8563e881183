"""Checks that weights and optimizer state hold no NaN or infinity."""

import cmath
from collections.abc import Iterable

import torch

from ftsup.trainer.state.layout import Piece


def checked(pieces: list[Piece], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Those of the pieces' tensors that must be finite."""
    pairs = zip(pieces, tensors, strict=True)
    return [tensor for piece, tensor in pairs if must_be_finite(piece, tensor) and tensor.numel()]


def must_be_finite(piece: Piece, tensor: torch.Tensor) -> bool:
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return piece.role in ("trained", "weight") and inexact and tensor.element_size() > 1


def largest_magnitude(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Finite exactly if all the tensors are. It stays on their device, with no synchronisation."""
    # Tensors of one type take a few kernels in all; mixed ones would take some for each.
    by_type: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        by_type.setdefault(tensor.dtype, []).append(tensor)
    norms = [torch.stack(torch._foreach_norm(alike, torch.inf)) for alike in by_type.values()]
    return torch.cat([each.double() for each in norms]).max()


def is_finite(tensor: torch.Tensor) -> bool:
    # A sum is several times faster than isfinite(), and can err only by overflowing.
    return cmath.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    return all(map(is_finite, tensors))
