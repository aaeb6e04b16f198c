"""Stands in for bitsandbytes with plain torch. All its names are in this one namespace."""

# ruff: noqa: F401
from torch import nn

from .eight_bits import Int8Params, Linear8bitLt, int8_vectorwise_dequant
from .four_bits import Linear4bit, Params4bit, QuantState, dequantize_4bit, quantize_4bit
from .optimizers import GlobalOptimManager
from .optimizers import optimizer_named as __getattr__

features = {"multi_backend"}
supported_torch_devices = {"cuda"}
LinearNF4 = LinearFP4 = Linear4bit
Embedding = StableEmbedding = nn.Embedding
