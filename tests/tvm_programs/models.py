"""What the tests of whole models share."""

import torch
import torch.nn.functional as F
import tvm
from torch import nn
from tvm.relax.frontend.torch import from_exported_program

import memhammer as mh


class Block(nn.Module):
    """A transformer's: attention and an MLP, each after a norm and beside a skip."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        batch, tokens, width = x.shape
        parts = self.qkv(self.norm(x)).view(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(parts[0], parts[1], parts[2])
        x = x + self.project(mixed.transpose(1, 2).reshape(batch, tokens, width))
        return x + self.mlp(x)


def exported(model, example, dynamic, half=False):
    shapes = ({0: torch.export.Dim("batch", max=64)},) if dynamic else None
    with torch.no_grad():
        program = torch.export.export(model, (example,), dynamic_shapes=shapes)
    module = from_exported_program(program)
    return tvm.relax.transform.ToMixedPrecision()(module) if half else module


def compile_model(module, arch, **options):
    return tvm.compile(module, mh.target(arch), tir_pipeline="memhammer", **options)
