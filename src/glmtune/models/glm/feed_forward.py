"""The feed-forward block of GLM-10B and ChatGLM-6B, with its published names."""

from torch import Tensor, nn
from torch.nn import functional


class FeedForward(nn.Module):
    def __init__(self, width: int, inner_width: int, gelu_approximation: str) -> None:
        super().__init__()
        self.gelu_approximation = gelu_approximation
        self.dense_h_to_4h = nn.Linear(width, inner_width)
        self.dense_4h_to_h = nn.Linear(inner_width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.dense_4h_to_h(functional.gelu(self.dense_h_to_4h(hidden), approximate=self.gelu_approximation))
