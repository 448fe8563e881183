"""GPT-2, with the parameter names of OpenAI's release."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ftsup.trainer.gpt2.shape import Shape


class Attention(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.n_head = shape.n_head
        self.dropout = dropout
        self.c_attn = nn.Linear(shape.n_embd, 3 * shape.n_embd)
        self.c_proj = nn.Linear(shape.n_embd, shape.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(-1, (self.n_head, -1)).transpose(1, 2)  # (batch, head, time, channel)
            for part in self.c_attn(x).chunk(3, dim=-1)
        )
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        return F.dropout(self.c_proj(mixed.transpose(1, 2).flatten(2)), dropout)


class MLP(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.c_fc = nn.Linear(shape.n_embd, 4 * shape.n_embd)
        self.c_proj = nn.Linear(4 * shape.n_embd, shape.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.gelu(self.c_fc(x), approximate="tanh")
        return F.dropout(self.c_proj(hidden), self.dropout, self.training)


class Block(nn.Module):
    def __init__(self, shape: Shape, dropout: float, recompute: bool) -> None:
        super().__init__()
        self.recompute = recompute
        self.ln_1 = nn.LayerNorm(shape.n_embd)
        self.attn = Attention(shape, dropout)
        self.ln_2 = nn.LayerNorm(shape.n_embd)
        self.mlp = MLP(shape, dropout)

    def forward(self, x: Tensor) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return cast(Tensor, checkpoint(self.transform, x, use_reentrant=False))
        return self.transform(x)

    def transform(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x))
        return cast(Tensor, x + self.mlp(self.ln_2(x)))


class GPT(nn.Module):
    """The output layer is the token embedding, so no parameter has two names."""

    def __init__(self, shape: Shape, dropout: float = 0.0, recompute: bool = False) -> None:
        super().__init__()
        self.shape = shape
        self.dropout = dropout
        self.wte = _embedding(shape.vocab_size, shape.n_embd)
        self.wpe = _embedding(shape.block_size, shape.n_embd)
        self.h = nn.ModuleList(Block(shape, dropout, recompute) for _ in range(shape.n_layer))
        self.ln_f = nn.LayerNorm(shape.n_embd)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """The mean loss, or without `targets` the logits: (batch, time, vocabulary)."""
        x = self.features(tokens)
        return self.logits(x) if targets is None else self.loss(x, targets)

    def features(self, tokens: Tensor) -> Tensor:
        x = self.wte(tokens) + self.wpe.weight[: tokens.size(1)]
        x = F.dropout(x, self.dropout, self.training)
        for block in self.h:
            x = block(x)
        return cast(Tensor, x)

    def logits(self, x: Tensor) -> Tensor:
        # The vocabulary is padded for this product only. Checkpoints keep GPT-2's own shapes,
        # and no made-up token takes a share of the softmax.
        weight: Tensor = self.wte.weight
        padding = self.shape.padded_vocab_size - self.shape.vocab_size
        if padding and weight.is_cuda:
            weight = F.pad(weight, (0, 0, 0, padding))
        return F.linear(self.ln_f(x), weight)[..., : self.shape.vocab_size]

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(x).float().flatten(0, 1), targets.flatten())


def _embedding(rows: int, width: int) -> nn.Embedding:
    # Skips the default initialisation, which on the meta device imports the whole compiler.
    return nn.Embedding(rows, width, _weight=torch.empty(rows, width))
