"""Whose shares of a snapshot one rank has to read. In doubt it names too many."""

from collections import defaultdict

from torch.distributed.tensor import DTensor

from ftsup.trainer.state.layout import Chunk, Layout, TensorRef, local_offsets, local_part
from ftsup.trainer.state.tracked import TrackedState

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""Offsets and sizes."""


def needed_shares(layouts: list[Layout], state: TrackedState) -> set[int]:
    """`layouts` is by the rank that saved it."""
    refs = layouts[state.rank % len(layouts)].refs
    shards = _Shards(state)
    readers: dict[str, list[TensorRef]] = defaultdict(list)
    for ref in refs:
        readers[ref.key].append(ref)
    return {
        rank
        for rank, layout in enumerate(layouts)
        if any(shards.reads(ref, chunk) for chunk in layout.chunks for ref in readers[chunk.key])
    }


class _Shards:
    """The boxes that this rank's live DTensors cover."""

    def __init__(self, state: TrackedState) -> None:
        capture = state.capture()
        self._by_path = {}
        self._by_shape: dict[tuple[int, ...], set[Box]] = defaultdict(set)
        for ref, tensor in zip(capture.plan.layout.refs, capture.tensors, strict=True):
            box = local_offsets(tensor), tuple(local_part(tensor).shape)
            self._by_path[ref.path] = tuple(tensor.shape), box
            if isinstance(tensor, DTensor) or ref.role == "trained":
                self._by_shape[tuple(tensor.shape)].add(box)

    def reads(self, ref: TensorRef, chunk: Chunk) -> bool:
        if ref.shard_dims is None or 0 in chunk.shape:
            return True
        shape, box = self._by_path.get(ref.path, (None, None))
        if box is not None and shape == chunk.shape:
            return _overlap(box, chunk)
        # An optimizer's state that does not exist yet will be cut as its parameter is.
        alike = self._by_shape.get(chunk.shape) if ref.role == "trained" else None
        return not alike or any(_overlap(each, chunk) for each in alike)


def _overlap(box: Box, chunk: Chunk) -> bool:
    spans = zip(*box, chunk.offsets, chunk.sizes, strict=True)
    return all(max(a, b) < min(a + m, b + n) for a, m, b, n in spans)
