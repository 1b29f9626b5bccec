"""Latents for those who train on them: other releases of the VAE, clips that skip frames, previews and diffsynth."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from roboshard import ConfigError
from roboshard.pipeline.latents import models
from roboshard.pipeline.latents.weights import VAE_FILES, Weights
from roboshard.store import load_version
from testkit import wan
from testkit.recordings import Recording
from testkit.support import build, read_all

pytestmark = pytest.mark.slow

LAYER = {"image_size": (16, 32), "latents": "clip", "latent_dtype": "float32", "cameras": "front", "val_episodes": 2}


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return Recording(tmp_path_factory.mktemp("source"), (7, 22, 1))


@pytest.fixture(scope="module")
def skipping(short, tmp_path_factory):
    """Clips of every second frame, with text. Also the weights' folder and diffsynth's VAE."""
    folder = tmp_path_factory.mktemp("wan")
    vae, _ = wan.save_vae(folder / "Wan2.1_VAE.pth"), wan.save_text_encoder(folder)
    options = {"vae": folder, "text_encoder": folder, "latent_stride": 4, "latent_frame_step": 2}
    return build(short, folder / "store", **LAYER, **options), folder, vae


def as_video(frames):
    """From uint8 (T, 3, H, W)."""
    return torch.tensor(frames).permute(1, 0, 2, 3) / 127.5 - 1


@pytest.mark.parametrize("version", ["2.1", "2.2"])
def test_the_vae_of_a_diffusers_repository_gives_what_diffusers_does(tmp_path, version):
    from diffusers import AutoencoderKLWan

    torch.manual_seed(0)
    newer = {"z_dim": 48, "is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
    theirs = AutoencoderKLWan(base_dim=8, **(newer | {"decoder_base_dim": 12} if version == "2.2" else {})).eval()
    theirs.save_pretrained(tmp_path / "vae")
    vae = models.Vae(Weights.find("--vae", str(tmp_path), VAE_FILES), "float32", False)
    frames = np.random.default_rng(0).integers(0, 256, (5, 3, 32, 32), np.uint8)
    latent = vae.encode(frames.transpose(0, 2, 3, 1)[None])[0]
    mean, std = (values[:, None, None, None] for values in (vae.load().mean, vae.load().std))
    with torch.no_grad():
        expected = theirs.encode(as_video(frames)[None]).latent_dist.mode()[0]
        pictures = theirs.decode((torch.tensor(latent) * std + mean)[None]).sample[0].permute(1, 2, 3, 0)
    np.testing.assert_allclose(latent, (expected - mean) / std, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(models.decode(vae.weights, latent), (pictures + 1) * 127.5, atol=0.6)


def test_a_safetensors_release_is_found_by_its_name(skipping, tmp_path):
    save_file(
        {f"model.{k}": v for k, v in skipping[2].model.state_dict().items()}, tmp_path / "wan_2.1_vae.safetensors"
    )
    assert models.latent_geometry(Weights.find("--vae", str(tmp_path), VAE_FILES)) == (16, 8)


def test_a_clip_that_skips_frames_still_spans_its_actions(skipping, short):
    built, _, vae = skipping
    plain, data = read_all(built), read_all(built, layer="clip")
    rows = data["raw_action"][:, 0].astype(int)
    assert np.array_equal(data["action_chunk"], plain["action_chunk"][rows])
    for place, row in enumerate(rows):
        taken = np.arange(row, short.starts[data["episode_index"][place] + 1], 2)[:9]
        with torch.no_grad():
            video = as_video(plain["image"][np.pad(taken, (0, 9 - len(taken)), "edge"), 0])
            expected = vae.encode([video], device="cpu")[0]
        np.testing.assert_allclose(data["latent"][place, 0], expected, rtol=1e-3, atol=2e-5)
        assert data["latent_is_pad"][place].tolist() == [first >= len(taken) for first in (0, 1, 5)]
    manifest = json.loads(load_version(built).manifest.to_bytes())
    assert (manifest["format"], manifest["layers"]["clip"]["frame_step"]) == (2, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"latent_size": "360x640"}, "multiples of 16, not 360x640. Pass --latent-size, such as 352x640"),
        ({"latent_frame_step": 3}, "does not divide the chunk of 16"),
    ],
)
def test_clips_that_could_not_be_trained_on_are_refused(skipping, short, store, options, message):
    with pytest.raises(ConfigError, match=message):
        build(short, store, vae=skipping[1], **LAYER | options)


def test_a_preview_shows_what_diffsynth_decodes_of_that_clip(run, skipping, tmp_path, monkeypatch):
    built, folder, vae = skipping
    shown, sheet = [], Image.new("RGB", (3, 2))
    arguments = ("preview", built, "--layer", "clip", "--vae", folder, "--episode", 1, "--step", 5, "--output")
    assert run(*arguments, tmp_path / "real.png")[0] == 0
    assert len(Image.open(tmp_path / "real.png").getcolors(1 << 20)) > 100
    monkeypatch.setattr("roboshard.pipeline.preview.comparison_sheet", lambda *given: shown.extend(given) or sheet)
    run(*arguments, tmp_path / "sheet.png")
    latent = torch.tensor(read_all(built, layer="clip", episodes=[1])["latent"][1]).float()
    with torch.no_grad():
        expected = (vae.decode(latent, device="cpu")[0].permute(1, 2, 3, 0) + 1) * 127.5
    assert list(shown[1]) == list(range(4, 22, 2))
    np.testing.assert_allclose(*shown[2].values(), expected, atol=0.6)


def test_diffsynths_trainer_takes_a_step_on_the_exported_cache(run, skipping, tmp_path):
    from diffsynth.core import UnifiedDataset
    from diffsynth.diffusion import FlowMatchSFTLoss
    from diffsynth.models.wan_video_dit import WanModel
    from diffsynth.pipelines.wan_video import WanVideoPipeline

    assert run("export", skipping[0], tmp_path / "cache", "--format", "diffsynth")[0] == 0
    dataset, data = UnifiedDataset(base_path=str(tmp_path / "cache")), read_all(skipping[0], layer="clip", episodes=[1])
    assert sorted(path.name for path in tmp_path.glob("cache/*")) == ["000001_000000.pth", "000001_000004.pth"]
    assert len(dataset) == 2
    shared, positive, _ = torch.load(tmp_path / "cache/000001_000004.pth", weights_only=True)
    assert torch.equal(shared["input_latents"], torch.tensor(data["latent"][1]).bfloat16())
    tokens = torch.tensor(data["prompt_emb"][1]).bfloat16()
    assert torch.equal(positive["context"][0, : len(tokens)], tokens)

    pipe = WanVideoPipeline(device="cpu", torch_dtype=torch.bfloat16)
    sizes = {"dim": 24, "ffn_dim": 24, "freq_dim": 16, "num_heads": 2, "num_layers": 1, "eps": 1e-6}
    pipe.dit = WanModel(in_dim=16, out_dim=16, text_dim=32, patch_size=(1, 2, 2), has_image_input=False, **sizes)
    pipe.dit.bfloat16()
    pipe.scheduler.set_timesteps(1000, training=True)
    shared, positive, _ = dataset[0]
    FlowMatchSFTLoss(pipe, **shared, **positive).backward()
    for layer in (pipe.dit.patch_embedding, pipe.dit.text_embedding[0]):
        assert 0 < layer.weight.grad.float().norm() < torch.inf
