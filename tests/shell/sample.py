"""A model with a shape bug, as source, for cells and scripts."""

MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(1, 8, 3, stride=4, padding=1)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(392, 32))

    def forward(self, x):
        hidden = self.features(x)
        return self.head(hidden)

model = Net()
images = torch.randn(4, 1, 32, 32)
"""
