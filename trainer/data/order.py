"""The order of training sequences: a pure function, so that finding a position is a seek."""

import math
from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from ftsup.trainer.data.stream import TokenStream


class Sequences:
    """An endless, numbered series of sequences of `seq_len` tokens, each with one more as target.

    Without a seed they follow each other through the stream and wrap at its end. With one, each
    pass over the stream takes them in another order.
    """

    def __init__(
        self, stream: TokenStream, seq_len: int, vocab_size: int, seed: int | None = None
    ) -> None:
        self._stream = stream
        self._seq_len = seq_len
        self._vocab_size = vocab_size
        self._seed = seed

    @property
    def whole(self) -> int:
        """How many sequences the stream holds without wrapping; at least one."""
        return max(1, (len(self._stream) - 1) // self._seq_len)

    def read(self, numbers: Sequence[int]) -> NDArray[np.int64]:
        rows = np.empty((len(numbers), self._seq_len + 1), np.int64)
        for row, number in zip(rows, numbers, strict=True):
            self._stream.read_into(row, self._start(number), self._vocab_size)
        return rows

    def _start(self, number: int) -> int:
        if self._seed is not None:
            per_pass = math.ceil(len(self._stream) / self._seq_len)
            epoch, number = divmod(number, per_pass)
            number = permute(number, per_pass, f"{self._seed} {epoch}")
        return number * self._seq_len % len(self._stream)


def permute(index: int, count: int, key: str) -> int:
    """Where `index` lands in a shuffle of `range(count)`, with no table: a Feistel network."""
    bits = (count.bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        high, low = index >> bits, index & mask
        for turn in range(4):
            noise = xxhash.xxh3_64_intdigest(f"{key} {turn} {low}".encode())
            high, low = low, high ^ (noise & mask)
        index = high << bits | low
        # The network permutes a power of two. Following its cycle leads back into range.
        if index < count:
            return index
