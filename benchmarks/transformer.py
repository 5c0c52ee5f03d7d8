"""A plain decoder-only transformer, by default on bytes."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

VOCABULARY = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        hidden = nn.Linear(width, 4 * width), nn.ReLU(inplace=True), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *hidden)

    def forward(self, states: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(states)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(*qkv, is_causal=True)
        states = states + self.projection(attended.transpose(1, 2).flatten(2))
        return states + self.mlp(states.flatten(0, 1)).view_as(states)


class Transformer(nn.Module):
    def __init__(
        self, layers: int, width: int, heads: int, context: int, vocabulary: int = VOCABULARY
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, sequences: Tensor) -> Tensor:
        """The mean loss of predicting each token but the first, in nats."""
        logits = self.head(self.blocks(self.tokens(sequences[:, :-1]) + self.positions))
        return cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())
