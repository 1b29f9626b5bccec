"""A store and a text encoder that need no download, no video decoder and no Ray."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from PIL import Image

from roboshard.pipeline.executors import Executor
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.sources import CameraInfo, Column, Description, Episode, Steps
from roboshard.pipeline.stages import run_build
from roboshard.store.storage import FileInfo, LocalStorage

CAMERAS = ("left", "right", "wrist")
JOINTS = 7
LENGTH = 100  # steps in an episode
WORDS = ("move", "slowly", "to", "the", "red", "green", "blue", "block", "beside", "cup")


@lru_cache(maxsize=len(CAMERAS))
def _scenery(camera, side):
    """(2 * side, 2 * side, 3), with detail at every scale, so that JPEG has as much to do as on a real picture."""
    random, total = np.random.default_rng(camera), np.full((2 * side, 2 * side, 3), 128.0)
    for cells, strength in ((6, 90), (side // 8, 40), (side // 2, 14)):
        coarse = Image.fromarray(random.integers(256, size=(cells, cells, 3), dtype=np.uint8))
        total += (np.asarray(coarse.resize(total.shape[:2], Image.Resampling.BICUBIC)) / 255 - 0.5) * 2 * strength
    return total.clip(0, 255).astype(np.uint8)


def _joints(episode):
    """(LENGTH + 1, JOINTS), from -1 to 1. Each joint swings slowly."""
    random = np.random.default_rng(episode)
    phases, rates = random.uniform(0, 2 * np.pi, JOINTS), random.uniform(0.01, 0.03, JOINTS)
    return np.sin(phases + rates * np.arange(LENGTH + 1)[:, None]).astype(np.float32)


@dataclass(frozen=True)
class Arm:
    """A Source. Its action is the joints' next position, and each camera pans with two of the joints."""

    storage: LocalStorage
    count: int  # of episodes
    side: int

    def describe(self):
        cameras = tuple(CameraInfo(name, name) for name in CAMERAS)
        columns = {"state": Column(False), "action": Column(False), "task": Column(True)}
        return Description("synthetic", 15.0, cameras, columns, ("action",), ("state",), "task", None)

    def episodes(self, cameras):
        return [Episode(number, str(number), 0, None) for number in range(self.count)]

    def read(self, episode, columns):
        joints = _joints(episode.number)
        task = " ".join(np.random.default_rng(episode.number).choice(WORDS, 3 + episode.number % 10))
        values = {"state": joints[:-1], "action": joints[1:], "task": np.full(LENGTH, task, object)}
        footage = (episode.number,) * len(CAMERAS)
        return Steps(LENGTH, values, footage, (FileInfo("synthetic", 0, ""),), {}, {})

    def frames(self, footage, start, stop, threads):
        episode, side = footage[0], self.side
        for step, joints in enumerate(_joints(episode)[start:stop], start):
            corners = ((joints + 1) / 2 * side).astype(int)
            pictures = []
            for camera in range(len(CAMERAS)):
                top, left = corners[2 * camera : 2 * camera + 2]
                picture = _scenery(camera, side)[top : top + side, left : left + side].copy()
                picture[0, 0] = (episode, step, camera)  # so that no two are equal
                pictures.append(picture)
            yield pictures

    def close(self):
        """Nothing is open."""


def build(store, episodes, side, codec):
    recipe = Recipe.parse({"image_size": side, "codec": codec, "val_episodes": 0})
    run_build([Arm(LocalStorage(str(store)), episodes, side)], str(store), recipe, Executor(), False, flags={})


def save_text_encoder(folder, size):
    """Seeded weights in the architecture of t5-small, the flow policy's default, or of a tiny T5."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    transformers.logging.disable_progress_bar()
    vocabulary = {word: number for number, word in enumerate(("<pad>", "</s>", "<unk>", *WORDS))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {} if size == "base" else {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    torch.manual_seed(0)
    transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(vocabulary), **sizes)).save_pretrained(folder)
