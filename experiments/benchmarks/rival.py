"""The same model in x-transformers, built from what `export` prints."""

from torch import nn
from x_transformers import Decoder, TransformerWrapper

from ...search_spaces import Architecture
from ...supernet import ModelConfig
from ...supernet.convert.x_transformers import decoder_arguments

VOCABULARY = 65


def x_transformer(architecture: Architecture, config: ModelConfig) -> nn.Module:
    """With fused attention. Its norms and its head have no bias, which saves it a little."""
    layers = Decoder(**decoder_arguments(architecture, config), ff_custom_activation=nn.ReLU())
    return TransformerWrapper(
        num_tokens=VOCABULARY, max_seq_len=1024, attn_layers=layers, tie_embedding=True
    )
