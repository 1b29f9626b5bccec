"""Instructions as tokens: learned words, a frozen pretrained encoder, or a layer's stored embeddings."""

import re
import zlib
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from roboshard.errors import ConfigError, summary
from train.policies.base import Batch, PolicySpec
from train.policies.positions import sinusoid

PRETRAINED = "google-t5/t5-small"
MAX_TOKENS = 64
_BUCKETS = {"base": 16_384, "tiny": 1024}
_WORD = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+"
)  # Chinese and Japanese by character
_PROBE = "pick up the red block"


def _word_numbers(text: str, buckets: int) -> Tensor:
    """(tokens, 2). Each word has two hashes, so two words hardly ever share both; an empty text is one token."""
    codes = [zlib.crc32(word.encode()) for word in _WORD.findall(text.casefold())[:MAX_TOKENS] or [""]]
    return torch.tensor([divmod(code % buckets**2, buckets) for code in codes])


class _Frozen:
    """Not a module, so that its weights stay out of the optimizer and the checkpoints."""

    def __init__(self, name: str) -> None:
        import transformers

        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self._model: Any = transformers.AutoModelForTextEncoding.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
            )
        except (OSError, ValueError) as error:
            found = f"The text encoder {name} cannot be loaded ({summary(error)})"
            raise ConfigError(f"{found}. Name a hub model or a folder with safetensors weights, or 'words'.") from None
        self.encode = lru_cache(maxsize=8192)(self._encode)

    @torch.no_grad()
    def _encode(self, text: str, device: torch.device) -> Tensor:
        """One text at a time and in float32, so that its embedding is the same in every batch and on the robot."""
        tokens = self._tokenizer(text, return_tensors="pt", truncation=True, max_length=MAX_TOKENS).to(device)
        with torch.autocast(device.type, enabled=False):
            embedded: Tensor = self._model.to(device)(**tokens).last_hidden_state[0]
        return embedded


class Instructions(nn.Module):
    def __init__(self, spec: PolicySpec, width: int) -> None:
        super().__init__()
        self._kind, self._buckets = spec.text_encoder, _BUCKETS[spec.size]
        self._frozen = None if self._kind in ("words", "stored") else _Frozen(self._kind)
        if self._kind == "words":
            self.words = nn.Embedding(self._buckets, width)
            self.order = nn.Buffer(sinusoid(torch.arange(MAX_TOKENS), width), persistent=False)
            return
        given = spec.prompt_dim
        if self._frozen:
            self.probe = nn.Buffer(self._frozen.encode(_PROBE, torch.device("cpu")).mean(0))
            self.register_load_state_dict_post_hook(Instructions._check_encoder)  # type: ignore[no-untyped-call]
            given = len(self.probe)
        self.projection = nn.Sequential(nn.LayerNorm(given), nn.Linear(given, width))

    def _check_encoder(self, _: object) -> None:
        assert self._frozen
        now = self._frozen.encode(_PROBE, self.probe.device).mean(0)
        if (now - self.probe).norm() > 0.01 * now.norm():
            raise ConfigError(f"The text encoder {self._kind} has other weights now than the policy was trained with.")

    def prepare(self, batch: Batch) -> Batch:
        if self._kind == "stored":
            return batch | {"text": batch["prompt_emb"].float(), "text_mask": batch["prompt_mask"]}
        device = next(self.parameters()).device
        distinct = {text: place for place, text in enumerate(dict.fromkeys(batch["instruction"]))}
        tokens = [self._frozen.encode(t, device) if self._frozen else _word_numbers(t, self._buckets) for t in distinct]
        places = torch.tensor([distinct[text] for text in batch["instruction"]], device=device)
        lengths = torch.tensor(list(map(len, tokens)), device=device)[places]
        text = pad_sequence(tokens, batch_first=True).to(device)[places]
        return batch | {"text": text, "text_mask": torch.arange(text.shape[1], device=device) < lengths[:, None]}

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The tokens (B, N, width), and their mean over the real ones (B, width)."""
        text, real = batch["text"], batch["text_mask"][:, :, None]
        if self._kind == "words":
            # A product, since a sum's mean would be the same for "red on blue" and "blue on red".
            tokens = self.words(text).sum(2) * (1 + self.order[: text.shape[1]] / 2)
        else:
            tokens = self.projection(text)
        return tokens, tokens.where(real, 0).sum(1) / real.sum(1).clamp(min=1)
