"""The size of a GPT-2 model, and what follows from it by arithmetic."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    n_layer: int
    n_head: int
    n_embd: int
    block_size: int
    vocab_size: int

    @property
    def padded_vocab_size(self) -> int:
        """Tensor cores want multiples of 64: 50,257 becomes 50,304."""
        return -(-self.vocab_size // 64) * 64

    @property
    def block_parameters(self) -> int:
        return 12 * self.n_embd**2 + 13 * self.n_embd

    @property
    def parameters(self) -> int:
        outside_blocks = (self.vocab_size + self.block_size + 2) * self.n_embd
        return self.n_layer * self.block_parameters + outside_blocks

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Every parameter's name and size."""
        width = self.n_embd
        sizes: dict[str, tuple[int, ...]] = {
            "wte.weight": (self.vocab_size, width),
            "wpe.weight": (self.block_size, width),
        }
        layers: dict[str, tuple[int, ...]] = {"ln_f": (width,)}
        for block in range(self.n_layer):
            layers[f"h.{block}.ln_1"] = layers[f"h.{block}.ln_2"] = (width,)
            layers[f"h.{block}.attn.c_attn"] = (3 * width, width)
            layers[f"h.{block}.attn.c_proj"] = (width, width)
            layers[f"h.{block}.mlp.c_fc"] = (4 * width, width)
            layers[f"h.{block}.mlp.c_proj"] = (width, 4 * width)
        for layer, size in layers.items():
            sizes |= {f"{layer}.weight": size, f"{layer}.bias": size[:1]}
        return sizes

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, counted as nanoGPT does, so that MFU figures compare."""
        multiplied = self.n_layer * self.block_parameters
        multiplied += (self.padded_vocab_size + 2) * self.n_embd
        return 6 * multiplied + 12 * self.n_layer * self.n_embd * seq_len
