"""Ports of Hugging Face's GPT-2 and ResNet, as a user would write them: other names, classes and layouts."""

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    """Its `attention` has q, k and v "split" or "fused", or is torch's own "module"."""

    def __init__(self, width, heads, attention):
        super().__init__()
        self.heads = heads
        self.attention = attention
        self.gelu = "tanh"
        self.n1 = nn.LayerNorm(width)
        if attention == "module":
            self.mha = nn.MultiheadAttention(width, heads)
        elif attention == "fused":
            self.qkv = nn.Linear(width, 3 * width)
            self.o = nn.Linear(width, width)
        else:
            self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.n2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        x = x + self.attend(self.n1(x))
        return x + self.down(F.gelu(self.up(self.n2(x)), approximate=self.gelu))

    def attend(self, x):
        length = x.size(1)
        future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        if self.attention == "module":
            x = x.transpose(0, 1)
            return self.mha(x, x, x, attn_mask=future)[0].transpose(0, 1)
        if self.attention == "fused":
            q, k, v = self.qkv(x).chunk(3, -1)
        else:
            k, q, v = self.k(x), self.q(x), self.v(x)
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in (q, k, v))
        scores = (q @ k.mT / q.size(-1) ** 0.5).masked_fill(future, -torch.inf)
        return self.o((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class GPT(nn.Module):
    def __init__(self, config, attention):
        super().__init__()
        self.positions = nn.Embedding(config.n_positions, config.n_embd)
        self.tokens = nn.Embedding(config.vocab_size, config.n_embd)
        blocks = [Block(config.n_embd, config.n_head, attention) for _ in range(config.n_layer)]
        self.layers = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(config.n_embd)
        self.head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids, attention_mask=None):
        x = self.positions(torch.arange(ids.size(1), device=ids.device)) + self.tokens(ids)
        return self.head(self.norm(self.layers(x)))


@torch.no_grad()
def port_gpt2(original, attention="split"):
    def load(layer, weight, bias):
        layer.weight.copy_(weight)
        layer.bias.copy_(bias)

    model = GPT(original.config, attention)
    body = original.transformer
    model.tokens.load_state_dict(body.wte.state_dict())
    model.positions.load_state_dict(body.wpe.state_dict())
    model.norm.load_state_dict(body.ln_f.state_dict())
    for new, old in zip(model.layers, body.h, strict=True):
        new.n1.load_state_dict(old.ln_1.state_dict())
        new.n2.load_state_dict(old.ln_2.state_dict())
        load(new.up, old.mlp.c_fc.weight.T, old.mlp.c_fc.bias)
        load(new.down, old.mlp.c_proj.weight.T, old.mlp.c_proj.bias)
        weight = old.attn.c_attn.weight.T
        bias = old.attn.c_attn.bias
        if attention == "module":
            new.mha.in_proj_weight.copy_(weight)
            new.mha.in_proj_bias.copy_(bias)
        elif attention == "fused":
            load(new.qkv, weight, bias)
        else:
            for pieces in zip((new.q, new.k, new.v), weight.chunk(3), bias.chunk(3), strict=True):
                load(*pieces)
        out = new.mha.out_proj if attention == "module" else new.o
        load(out, old.attn.c_proj.weight.T, old.attn.c_proj.bias)
    return model.eval()


def conv_and_norm(original):
    old = original.convolution
    conv = nn.Conv2d(old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding, bias=False)
    norm = nn.BatchNorm2d(old.out_channels)
    conv.load_state_dict(old.state_dict())
    norm.load_state_dict(original.normalization.state_dict())
    return conv, norm


class Bottleneck(nn.Module):
    """It writes in place, and unlike the original it takes the shortcut first."""

    def __init__(self, original):
        super().__init__()
        self.conv1, self.bn1 = conv_and_norm(original.layer[0])
        self.conv2, self.bn2 = conv_and_norm(original.layer[1])
        self.conv3, self.bn3 = conv_and_norm(original.layer[2])
        self.relu = nn.ReLU(inplace=True)
        self.skip = nn.Identity()
        if not isinstance(original.shortcut, nn.Identity):
            self.skip = nn.Sequential(*conv_and_norm(original.shortcut))

    def forward(self, x):
        identity = self.skip(x)
        x = self.relu(self.bn1(self.conv1(x)))
        x = self.relu(self.bn2(self.conv2(x)))
        x = self.bn3(self.conv3(x))
        x += identity
        return self.relu(x)


class ResNet(nn.Module):
    def __init__(self, original):
        super().__init__()
        self.conv, self.bn = conv_and_norm(original.resnet.embedder.embedder)
        layers = [layer for stage in original.resnet.encoder.stages for layer in stage.layers]
        self.blocks = nn.Sequential(*map(Bottleneck, layers))
        old = original.classifier[1]
        self.fc = nn.Linear(old.in_features, old.out_features)
        self.fc.load_state_dict(old.state_dict())

    def forward(self, images):
        x = F.max_pool2d(self.bn(self.conv(images)).relu_(), 3, 2, 1)
        return self.fc(self.blocks(x).mean((2, 3)))


def port_resnet(original):
    return ResNet(original).eval()
