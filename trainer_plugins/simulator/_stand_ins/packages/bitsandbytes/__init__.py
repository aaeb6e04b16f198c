"""bitsandbytes in plain torch: its names, all in one namespace."""

from torch import nn

from .eight_bits import Int8Params as Int8Params
from .eight_bits import Linear8bitLt as Linear8bitLt
from .eight_bits import int8_vectorwise_dequant as int8_vectorwise_dequant
from .four_bits import Linear4bit as Linear4bit
from .four_bits import Params4bit as Params4bit
from .four_bits import QuantState as QuantState
from .four_bits import dequantize_4bit as dequantize_4bit
from .four_bits import quantize_4bit as quantize_4bit
from .optimizers import GlobalOptimManager as GlobalOptimManager
from .optimizers import optimizer_named as __getattr__  # noqa: F401

features = {"multi_backend"}
supported_torch_devices = {"cuda"}
LinearNF4 = LinearFP4 = Linear4bit
Embedding = StableEmbedding = nn.Embedding
