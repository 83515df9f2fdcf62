"""Public architectures, unedited, at small sizes with random weights (transformers 5.27)."""

import torch
import transformers as tf
from torch import nn

from tests.cases import Case

SMALL_CONFIG = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "vocab_size": 256,
}


class FirstOutput(nn.Module):
    def __init__(self, model, input_name, **fixed_kwargs):
        super().__init__()
        self.model, self.input_name, self.fixed_kwargs = model, input_name, fixed_kwargs

    def forward(self, x):
        return self.model(**{self.input_name: x}, **self.fixed_kwargs, return_dict=False)[0]


def create_text_case(config, model_class=None, **fixed_kwargs):
    model = model_class(config) if model_class else tf.AutoModel.from_config(config, attn_implementation="eager")
    return Case(FirstOutput(model, "inputs_embeds", **fixed_kwargs), lambda: (torch.randn(1, 32, 64),))


def create_image_case(model_class, config):
    model = model_class._from_config(config, attn_implementation="eager")
    return Case(FirstOutput(model, "pixel_values"), lambda: (torch.randn(1, 3, 64, 64),))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True)
        self.stack = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.stack(x, mask=mask, is_causal=True)


class Codebook(nn.Module):
    def __init__(self):
        from transformers.models.mimi.modeling_mimi import MimiEuclideanCodebook

        super().__init__()
        self.codebook = MimiEuclideanCodebook(tf.MimiConfig(codebook_size=512, codebook_dim=64))
        self.codebook.embed_sum.normal_()

    def forward(self, x):
        return self.codebook.decode(self.codebook.encode(x))


def create_mimi_codebook_case():
    model = Codebook()
    entries = model.codebook.embed
    return Case(model, lambda: (entries[torch.randint(512, (1, 50))] + 0.3 * torch.randn(1, 50, 64),), True)


SUITE = {
    "torch_decoder": lambda: Case(Decoder(), lambda: (torch.randn(1, 32, 64),)),
    "gpt2": lambda: create_text_case(
        tf.GPT2Config(n_embd=64, n_layer=2, n_head=4, n_positions=64, vocab_size=256), use_cache=False
    ),
    "llama": lambda: create_text_case(tf.LlamaConfig(**SMALL_CONFIG, num_key_value_heads=2), use_cache=False),
    "xlnet": lambda: create_text_case(
        tf.XLNetConfig(d_model=64, n_layer=2, n_head=4, d_inner=128, vocab_size=256), use_mems=False
    ),
    "mamba2": lambda: create_text_case(
        tf.Mamba2Config(
            hidden_size=64,
            num_hidden_layers=1,
            num_heads=4,
            head_dim=32,
            state_size=16,
            chunk_size=16,
            n_groups=1,
            vocab_size=256,
        ),
        use_cache=False,
    ),
    "sam_vision": lambda: create_image_case(
        tf.SamVisionModel,
        tf.SamVisionConfig(
            hidden_size=64,
            output_channels=32,
            num_hidden_layers=2,
            num_attention_heads=4,
            image_size=64,
            patch_size=8,
            window_size=4,
            global_attn_indexes=[1],
            mlp_dim=128,
            initializer_range=0.02,
        ),
    ),
    "swin": lambda: create_image_case(
        tf.SwinModel, tf.SwinConfig(image_size=64, embed_dim=32, depths=[2, 2], num_heads=[2, 4], window_size=4)
    ),
    "mimi_codebook": create_mimi_codebook_case,
}
