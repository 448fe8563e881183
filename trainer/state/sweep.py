"""Copies tensors into a slot and checks them in one sweep, while the bytes are still in cache."""

from dataclasses import dataclass, field

import torch

from ftsup.trainer.state.finite import is_finite, must_be_finite
from ftsup.trainer.state.layout import Piece

# Smaller batches pay more for Python than they gain from the cache.
BATCH_BYTES = 1 << 20


@dataclass
class _Batch:
    first: int
    """Among all the parts into which the tensors are cut."""
    dtype: torch.dtype | None
    """None if it need not be finite."""
    start: int
    end: int
    parts: list[torch.Tensor] = field(default_factory=list)


class Sweep:
    """`views` lie in `raw` in this order, and the gaps between them hold zeros."""

    def __init__(self, raw: torch.Tensor, pieces: list[Piece], views: list[torch.Tensor]) -> None:
        self._rows = {at: rows for at, view in enumerate(views) if (rows := _rows_per_part(view))}
        batches: list[_Batch] = []
        count = 0
        for at, (piece, view) in enumerate(zip(pieces, views, strict=True)):
            dtype = view.dtype if must_be_finite(piece, view) else None
            start = piece.chunk.position
            for part in view.split(self._rows[at]) if at in self._rows else [view]:
                last = batches[-1] if batches else None
                if last is None or last.dtype != dtype or last.end - last.start >= BATCH_BYTES:
                    batches.append(last := _Batch(count, dtype, start, start))
                last.parts.append(part)
                last.end = start = start + part.nbytes
                count += 1
        self._batches = [
            (
                batch.parts,
                slice(batch.first, batch.first + len(batch.parts)),
                None if batch.dtype is None else raw[batch.start : batch.end].view(batch.dtype),
            )
            for batch in batches
        ]

    def copy(self, sources: list[torch.Tensor]) -> bool:
        """Says whether all was finite that must be."""
        parts = list(sources)
        for at in reversed(self._rows):
            parts[at : at + 1] = sources[at].split(self._rows[at])
        finite = True
        for targets, which, region in self._batches:
            torch._foreach_copy_(targets, parts[which])
            finite = finite and (region is None or is_finite(region))
        return finite


def _rows_per_part(view: torch.Tensor) -> int | None:
    """Cutting by rows works whatever the source's strides are."""
    if view.nbytes <= 2 * BATCH_BYTES:
        return None
    return -(-BATCH_BYTES * len(view) // view.nbytes)
