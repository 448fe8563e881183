"""Checksums that show whether the ranks really hold the same, where each stores only a share."""

import ctypes
import functools
from collections.abc import Callable, Iterator

import torch
import xxhash

from ftsup.trainer.state.codec import StatePath

Fingerprints = dict[StatePath, tuple[object, ...]]

_MASK = (1 << 62) - 1
_COLUMNS, _BATCH_WORDS = 4096, 1 << 23


@functools.lru_cache(maxsize=1 << 16)
def _memory_at(address: int, size: int) -> "ctypes.Array[ctypes.c_char]":
    # Not through NumPy, after which torch would never let the tensor be resized.
    return (ctypes.c_char * size).from_address(address)


def host_checksum(tensors: list[torch.Tensor], seed: int = 0) -> int:
    digest = xxhash.xxh3_64(seed=seed)
    for tensor in tensors:
        dense = tensor.contiguous()
        digest.update(_memory_at(dense.data_ptr(), dense.nbytes))
    return digest.intdigest() & _MASK


def device_checksum(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Each word counts by its place. It takes a few kernels for 32 MB, and never waits for them."""
    columns, rows = _weights(tensors[0].device)
    total = columns.new_zeros((), dtype=torch.int64)
    for batch in _batches(tensors):
        padding = columns.new_zeros(-sum(map(len, batch)) % _COLUMNS)
        words = torch.cat([*batch, padding]).view(-1, _COLUMNS)
        # A product loses high bits, so two changes of sign would cancel without the shift.
        sums = words.add_(words >> 15).mul_(columns).sum(1, dtype=torch.int32)
        total = total * 1_000_003 + (sums * rows[: len(sums)]).sum()
    return total


def _batches(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    batch: list[torch.Tensor] = []
    size = 0
    for tensor in tensors:
        raw = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        aligned = len(raw) % 4 == raw.storage_offset() % 4 == 0
        for part in raw.split(4 * _BATCH_WORDS if aligned else _BATCH_WORDS) if len(raw) else ():
            words = part.view(torch.int32) if aligned else part.int()
            if size + len(words) > _BATCH_WORDS:
                yield batch
                batch, size = [], 0
            batch.append(words)
            size += len(words)
    if batch:
        yield batch


@functools.cache
def _weights(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Odd, so that a change to one word always shows."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(1 << 30, (_COLUMNS,), generator=generator, device="cpu") * 2 + 1
    return drawn.to(device, torch.int32), (drawn.flip(0) * 0x10001).to(device)


def start_checksum(tensors: list[torch.Tensor], seed: int) -> Callable[[], int]:
    """Call the result once the current stream has got this far."""
    on_device = [each for each in tensors if not each.is_cpu]
    if not on_device:
        checksum = host_checksum(tensors, seed)
        return lambda: checksum
    host = host_checksum([each for each in tensors if each.is_cpu], seed)
    total = device_checksum(on_device).to("cpu", non_blocking=True)
    return lambda: (host ^ int(total)) & _MASK


def checksum_now(tensors: list[torch.Tensor], seed: int = 0) -> int:
    read = start_checksum(tensors, seed)
    if any(each.is_cuda for each in tensors):
        torch.cuda.current_stream().synchronize()
    return read()


def differing(by_rank: list[Fingerprints]) -> set[StatePath]:
    """The paths that some rank lacks, or holds with other contents."""
    paths = {path for prints in by_rank for path in prints}
    return {path for path in paths if len({prints.get(path) for prints in by_rank}) > 1}
