"""GPT-2's tokenizer, and the two ways of reading text as bytes."""

import numpy as np
from numpy.typing import NDArray

BYTE_VOCAB_SIZE = 256
GPT2_VOCAB_SIZE = 50_257
END_OF_TEXT = 50_256

# GPT-2's first 256 tokens are the single bytes: the visible ones in order, then the others.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
BYTES_IN_TOKEN_ORDER = _VISIBLE + [byte for byte in range(256) if byte not in _VISIBLE]


def single_byte_tokens(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Valid GPT-2 tokens for any text, made without the tokenizer's files."""
    table = np.argsort(BYTES_IN_TOKEN_ORDER).astype(np.uint8).tobytes()
    return np.frombuffer(data.tobytes().translate(table), np.uint8)
