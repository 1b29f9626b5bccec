"""Seeded weights in Wan's architectures, saved as Wan's are. They test the code, and mean nothing."""

import torch
from diffsynth.core.vram.initialization import skip_model_initialization
from diffsynth.models import wan_video_vae
from diffsynth.models.wan_video_text_encoder import WanTextEncoder
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

WORDS = ["<pad>", "</s>", "<unk>", "turn", "left", "lift", "the", "cup", "stack"]


def save_vae(path, width=8, version="2.1", seed=0):
    """Returns diffsynth's VAE with those weights. The real Wan 2.1 has the width 96."""
    torch.manual_seed(seed)
    with skip_model_initialization():
        vae = (wan_video_vae.WanVideoVAE if version == "2.1" else wan_video_vae.WanVideoVAE38)()
    kind = type(vae.model)
    model = kind(dim=width) if version == "2.1" else kind(dim=width, dec_dim=width)
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):  # zero at first, which would leave attention untested
            torch.nn.init.normal_(weight, std=0.05)
    torch.save(model.state_dict(), path)
    vae.model = model.eval()
    return vae


def save_text_encoder(folder):
    torch.manual_seed(0)
    model = WanTextEncoder(vocab=len(WORDS), dim=32, dim_attn=16, dim_ffn=64, num_heads=4, num_layers=2).eval()
    torch.save(model.state_dict(), folder / "models_t5_umt5-xxl-enc-bf16.pth")
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder / "google/umt5-xxl")
    return model
