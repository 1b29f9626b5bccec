"""Turns a batch's language instructions into token embeddings for the built-in policies.

`--text-encoder` chooses the source: "words" learns an embedding for each hashed word, "stored" takes the embeddings
that were built into the store's clip layer, and any other value names a frozen pretrained Hugging Face encoder.
"""

import re
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from roboshard.errors import ConfigError, summary
from roboshard.loaders.batching.device import upload
from roboshard.train.policies.base import Batch, PolicySpec
from roboshard.train.policies.positions import sinusoid

DEFAULT_PRETRAINED_ENCODER = "google-t5/t5-small"
MAX_TOKENS = 64  # Later words or tokens of an instruction are ignored.

_HASH_BUCKETS = {"base": 16_384, "tiny": 1024}  # rows of the word embedding, for each model size
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_KANA_AND_HAN = r"\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_KANA_AND_HAN}]|[^\W{_KANA_AND_HAN}]+")

_PROBE_TEXT = "pick up the red block"  # Its embedding is a checkpoint's fingerprint of the pretrained encoder.
_PROBE_TOLERANCE = 0.01  # the relative change in that embedding above which the encoder counts as another
_PRECOMPUTE_BATCH_SIZE = 256
_MAX_CACHE_BYTES = 2 << 30  # enough for the embeddings of a million tokens of t5-small


@lru_cache(maxsize=1 << 16)
def _hash_words(text: str, buckets: int) -> Tensor:
    """Two embedding rows for each word, int64 (words, 2), so that two words hardly ever have both in common.

    A text without words counts as one empty word.
    """
    words = _WORD.findall(text.casefold())[:MAX_TOKENS] or [""]
    hashes = [zlib.crc32(word.encode()) for word in words]
    return torch.tensor([divmod(word_hash % buckets**2, buckets) for word_hash in hashes])


class _FrozenEncoder:
    """A pretrained text encoder, with a cache of its outputs.

    It is not an `nn.Module`, so that its weights stay out of the optimizer and the checkpoints.
    """

    def __init__(self, name: str) -> None:
        import transformers

        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self._model: Any = transformers.AutoModelForTextEncoding.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
            )
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"The text encoder {name} cannot be loaded ({summary(error)}). "
                "Name a hub model or a folder with safetensors weights, or 'words'."
            ) from None
        self._cache: dict[tuple[str, torch.device], Tensor] = {}
        self._cache_bytes = 0

    @property
    def cache_is_full(self) -> bool:
        return self._cache_bytes >= _MAX_CACHE_BYTES

    def embed(self, texts: Sequence[str], device: torch.device) -> list[Tensor]:
        """Each text's embedding (tokens, D). Uncached texts are encoded in one batch, and cached if there is room."""
        uncached = [text for text in dict.fromkeys(texts) if (text, device) not in self._cache]
        encoded: dict[str, Tensor] = {}
        if uncached:
            encoded = dict(zip(uncached, self._encode(uncached, device), strict=True))
        if not self.cache_is_full:
            for text, embedding in encoded.items():
                self._cache[text, device] = embedding
                self._cache_bytes += embedding.nbytes
        return [encoded[text] if text in encoded else self._cache[text, device] for text in texts]

    def tokenize(self, texts: Sequence[str]) -> Mapping[str, list[list[int]]]:
        """The model's inputs, such as `input_ids` and `attention_mask`, each with an unpadded row for each text."""
        inputs: Mapping[str, list[list[int]]] = self._tokenizer(
            list(texts), truncation=True, max_length=MAX_TOKENS, return_attention_mask=True
        )
        return inputs

    @torch.no_grad()
    def _encode(self, texts: Sequence[str], device: torch.device) -> Sequence[Tensor]:
        """Run the model in float32 with the padding masked, so a text embeds the same in training and on a robot."""
        inputs = self.tokenize(texts)
        lengths = [len(ids) for ids in inputs["input_ids"]]
        longest = max(lengths)
        # The tokenizer is not asked to pad, since some have no padding token and others pad at the start.
        padded_inputs = {}
        for key, rows in inputs.items():
            padded_inputs[key] = [row + [0] * (longest - len(row)) for row in rows]
        tensors = {key: upload(rows, device, torch.int64) for key, rows in padded_inputs.items()}
        with torch.autocast(device.type, enabled=False):
            embeddings: Tensor = self._model.to(device)(**tensors).last_hidden_state
        unpadded_rows = upload(np.flatnonzero(padded_inputs["attention_mask"]), device)
        return torch.split(embeddings.flatten(0, 1)[unpadded_rows], lengths)


class InstructionEncoder(nn.Module):
    """Embeds instructions as tokens of `width` channels, in two stages.

    `prepare` turns the strings into padded tensors, outside `torch.compile`. `forward` applies the learned weights.
    """

    def __init__(self, spec: PolicySpec, width: int) -> None:
        super().__init__()
        self._encoder_name = spec.text_encoder
        self._buckets = _HASH_BUCKETS[spec.size]
        self._frozen = None if spec.text_encoder in ("words", "stored") else _FrozenEncoder(spec.text_encoder)
        self._min_padded_length = 0  # in tokens

        if spec.text_encoder == "words":
            self.words = nn.Embedding(self._buckets, width)
            self._word_positions = nn.Buffer(sinusoid(torch.arange(MAX_TOKENS), width), persistent=False)
            return
        embedding_width = spec.prompt_dim
        if self._frozen:
            # A checkpoint has this buffer in place of the encoder's weights, to notice when those have changed.
            self.probe = nn.Buffer(self._embed_probe_text(torch.device("cpu")))
            self.register_load_state_dict_post_hook(InstructionEncoder._check_probe)  # type: ignore[no-untyped-call]
            embedding_width = len(self.probe)
        self.projection = nn.Sequential(nn.LayerNorm(embedding_width), nn.Linear(embedding_width, width))

    def precompute(self, texts: Sequence[str], same_length: bool) -> None:
        """Encode a run's instructions before the first step, so that no step has to run the frozen encoder.

        With `same_length`, every later batch is padded to the longest of them, so a compiled step sees only one shape.
        """
        if self._encoder_name == "stored":
            return
        for start in range(0, len(texts), _PRECOMPUTE_BATCH_SIZE):
            group = texts[start : start + _PRECOMPUTE_BATCH_SIZE]
            if self._frozen and not self._frozen.cache_is_full:
                self._frozen.embed(group, self._device)
            if same_length:
                self._min_padded_length = max(self._min_padded_length, *self._count_tokens(group))

    def prepare(self, batch: Batch) -> Batch:
        """Add `text`, and `text_mask` (B, N), which is false for padding.

        `text` has the words' hashes, int64 (B, N, 2), or else the frozen or stored embeddings, float32 (B, N, D).
        """
        if self._encoder_name == "stored":
            return batch | {"text": batch["prompt_emb"].float(), "text_mask": batch["prompt_mask"]}
        device = self._device
        if self._frozen:
            sequences = self._frozen.embed(batch["instruction"], device)
        else:
            sequences = [_hash_words(text, self._buckets) for text in batch["instruction"]]
        lengths = np.array([len(sequence) for sequence in sequences])
        padded_length = max(self._min_padded_length, lengths.max())
        mask = np.arange(padded_length) < lengths[:, None]

        # One lookup pads the whole batch. The table is a row of zeros, for the padding, and then all tokens end to end.
        zero_row = sequences[0].new_zeros(1, sequences[0].shape[1])
        table = torch.cat([zero_row, *sequences])
        table_rows = mask.cumsum().reshape(mask.shape) * mask
        text = upload(table, device)[upload(table_rows, device)]
        return batch | {"text": text, "text_mask": upload(mask, device)}

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns a prepared batch's tokens (B, N, width), and their mean (B, width), which leaves out the padding."""
        text = batch["text"]
        mask = batch["text_mask"][:, :, None]
        if self._encoder_name == "words":
            word_embeddings = self.words(text).sum(2)
            # Positions multiply the words. If they were added, "red on blue" and "blue on red" would have one mean.
            tokens = word_embeddings * (1 + self._word_positions[: text.shape[1]] / 2)
        else:
            tokens = self.projection(text)
        mean_token = tokens.where(mask, 0).sum(1) / mask.sum(1).clamp(min=1)
        return tokens, mean_token

    @property
    def _device(self) -> torch.device:
        return next(self.parameters()).device

    def _count_tokens(self, texts: Sequence[str]) -> list[int]:
        if self._frozen:
            return [len(ids) for ids in self._frozen.tokenize(texts)["input_ids"]]
        return [len(_hash_words(text, self._buckets)) for text in texts]

    def _embed_probe_text(self, device: torch.device) -> Tensor:
        assert self._frozen
        (tokens,) = self._frozen.embed([_PROBE_TEXT], device)
        return tokens.mean(0)

    def _check_probe(self, _incompatible_keys: object) -> None:
        """Refuse a checkpoint that was trained with other weights in the frozen encoder. It runs after each load."""
        current = self._embed_probe_text(self.probe.device)
        if (current - self.probe).norm() > _PROBE_TOLERANCE * current.norm():
            raise ConfigError(
                f"The text encoder {self._encoder_name} has other weights now than the policy was trained with."
            )
