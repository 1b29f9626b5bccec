"""ACT and flow matching: what they look at, what they ignore, and what they learn."""

import itertools
import json
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torchvision.models import resnet18

from roboshard import ConfigError
from roboshard.cli.main import main
from roboshard.loaders import ShardLoader
from roboshard.train import fit, load_policy
from roboshard.train.demo.record import record
from roboshard.train.policies import BUILT_IN, noise, vision
from roboshard.train.policies.base import PolicySpec
from roboshard.train.policies.text import DEFAULT_PRETRAINED_ENCODER, InstructionEncoder
from testkit import wan
from testkit.recordings import Recording
from testkit.support import build, metrics

QUICK = {"size": "tiny", "batch_size": 4, "steps": 2, "num_workers": 1}
SPEC = PolicySpec("act", "tiny", 3, (32, 64), 3, 5, 16, "words")
each_policy = pytest.mark.parametrize("name", BUILT_IN)


def first_batch(ref, size=12, **options):
    with ShardLoader(ref, size, num_workers=1, **options) as loader:
        return next(iter(loader)) | {"seed": torch.arange(size)}


def perturbed_policy(spec):
    """A policy with noise added to its weights, since one that is left at zero would hide what flows through it."""
    torch.manual_seed(0)
    policy = BUILT_IN[spec.policy](spec).eval().requires_grad_(False)
    for weight in policy.parameters():
        weight += 0.02 * torch.randn_like(weight)
    return policy


def outputs(policy, batch):
    batch = policy.prepare(batch)
    return policy.loss(batch)["loss"], policy.predict(batch)


def scrambled(values, where):
    where = where.reshape(*where.shape, *[1] * (values.ndim - where.ndim))
    assert where.any()
    return torch.where(where, (torch.rand(values.shape) * 9).to(values.dtype), values)


@each_policy
def test_padding_and_other_samples_reach_nothing(arm, rover, name):
    policy, batch = perturbed_policy(replace(SPEC, policy=name, state_dim=4)), first_batch({arm: 1, rover: 1})
    expected = outputs(policy, batch)
    padding = {"image": ~batch["image_mask"], "action_chunk": batch["action_is_pad"]}
    torch.testing.assert_close(
        outputs(policy, batch | {k: scrambled(batch[k], v) for k, v in padding.items()}), expected
    )
    for row in range(3):
        alone = outputs(policy, {key: value[row : row + 1] for key, value in batch.items()})
        torch.testing.assert_close(alone, [part[row : row + 1] for part in expected], atol=1e-4, rtol=1e-4)

    head = policy.action_head if name == "act" else policy.action_expert.leave
    head.bias[4] += 5  # the rover has no such dimension
    changed = (outputs(policy, batch)[0] - expected[0]).abs() > 1e-4
    assert changed.tolist() == [dataset == "arm" for dataset in batch["dataset_name"]]


@each_policy
def test_a_prediction_follows_each_observation_and_never_the_answer(arm, name):
    policy, batch = perturbed_policy(replace(SPEC, policy=name, cameras=2)), first_batch(arm)
    expected = outputs(policy, batch)[1]
    for change in ({"image": 255 - batch["image"]}, {"state": batch["state"] + 1}, {"instruction": ["left turn"] * 12}):
        assert ((outputs(policy, batch | change)[1] - expected).abs().amax((1, 2)) > 1e-4).all(), change.keys()
    blind = {key: value for key, value in batch.items() if "action" not in key or key == "action_mask"}
    assert torch.equal(policy.predict(policy.prepare(blind)), expected)


@pytest.mark.slow
@each_policy
@pytest.mark.parametrize("options", [{"cameras": "none"}, {"state": "none"}])
def test_data_without_cameras_or_state(arm_recording, store, tmp_path, name, options):
    fit(build(arm_recording, store, **options), tmp_path / "run", policy=name, **QUICK)
    images = dict.fromkeys(arm_recording.cameras, np.zeros((8, 8, 3), np.uint8))
    seen = {"state": [1, 2, 3]} if "cameras" in options else {"images": images}
    assert np.isfinite(load_policy(tmp_path / "run")(seen | {"instruction": ""})).tolist() == [True] * 5


@pytest.mark.slow
@each_policy
def test_it_learns(arm, tmp_path, name):
    options = QUICK | {"steps": 80, "batch_size": 8, "log_freq": 20, "chunk": 4, "cameras": "front", "lr": 2e-3}
    losses = metrics(fit(arm, tmp_path, policy=name, **options).run, "l1" if name == "act" else "loss")
    assert losses[-1][0] < 0.7 * losses[0][0]


def test_noise_is_standard_and_a_function_of_the_seed():
    values = noise.normal(torch.arange(400), 0, 500)
    assert abs(values.mean()) < 0.01
    assert abs(values.std() - 1) < 0.01
    assert values.isfinite().all()
    assert torch.equal(noise.normal(torch.tensor([7]), 0, 500)[0], values[7])
    for other in (noise.normal(torch.arange(400), 1, 500), values.roll(1, 0), values.roll(1, 1)):
        assert abs((values * other).mean()) < 0.01


def test_a_seed_gives_the_noise_that_saved_runs_were_trained_with():
    drawn = noise.uniform(torch.tensor([0, 7, 2**62 + 5]), 3, 2) * 2**23 - 0.5
    assert drawn.tolist() == [[3930798, 6127034], [814564, 4523043], [5600435, 2685748]]


def test_the_backbone_is_torchvisions_resnet_with_the_weights_of_a_file(tmp_path):
    torch.manual_seed(0)
    theirs, images = resnet18(), torch.randint(256, (2, 1, 3, 48, 64), dtype=torch.uint8)
    theirs(torch.randn(4, 3, 32, 32))  # gives the norms statistics
    save_file(theirs.state_dict(), tmp_path / "resnet.safetensors")
    ours = vision.Backbone("base")
    ours.load_pretrained(str(tmp_path / "resnet.safetensors"))
    normalized = (images[:, 0].permute(0, 2, 3, 1) / 255 - torch.tensor(vision.IMAGENET_MEAN)) / torch.tensor(
        vision.IMAGENET_STD
    )
    expected = torch.nn.Sequential(*list(theirs.eval().children())[:-2])(normalized.permute(0, 3, 1, 2))
    torch.testing.assert_close(ours(images), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.slow
def test_the_default_flow_policy_with_its_real_pretrained_parts(arm, tmp_path):
    try:
        run = fit(arm, tmp_path, policy="flow", steps=1, batch_size=2, eval_freq=0, lr=0, num_workers=1).run
    except ConfigError as error:
        if "the hub did not give" in str(error) or "cannot be loaded" in str(error):
            pytest.skip(f"the model hub cannot be reached: {error}")
        raise
    from huggingface_hub import hf_hub_download

    model = load_policy(run).model
    assert model.spec.text_encoder == DEFAULT_PRETRAINED_ENCODER
    imagenet = load_file(hf_hub_download(vision.IMAGENET_WEIGHTS, "model.safetensors"))
    assert torch.equal(model.backbone.layer4[1].conv2.weight, imagenet["layer4.1.conv2.weight"])
    texts = model.prepare({"instruction": ["lift the red cup", "raise the red mug", "open the third drawer"]})["text"]
    lift, *others = texts.mean(1)
    assert torch.cosine_similarity(lift[None], torch.stack(others)).argmax() == 0


def save_bert(folder, seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(wan.WORDS), **sizes)).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(wan.WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


@pytest.mark.slow
def test_a_text_encoder_stays_frozen_and_a_change_in_it_is_noticed(arm, tmp_path):
    save_bert(tmp_path / "bert", 0)
    run = fit(arm, tmp_path / "run", policy="flow", text_encoder=tmp_path / "bert", **QUICK).run
    assert not [name for name in load_policy(run).model.state_dict() if "word_embeddings" in name]
    save_bert(tmp_path / "bert", 1)
    with pytest.raises(ConfigError, match="other weights now"):
        load_policy(run)


@pytest.mark.slow
@pytest.mark.parametrize("room", [True, False])
def test_instructions_are_encoded_before_training_or_else_together(tmp_path, monkeypatch, room):
    save_bert(tmp_path, 0)
    spec, words = replace(SPEC, text_encoder=str(tmp_path)), wan.WORDS[3:]
    texts = [" ".join(chosen) for count in range(1, 6) for chosen in itertools.product(words, repeat=count)]
    batch, passes = {"instruction": texts[:9000:300]}, []
    alone = [InstructionEncoder(spec, 8).prepare({"instruction": [each]})["text"][0] for each in batch["instruction"]]
    if not room:
        monkeypatch.setattr("roboshard.train.policies.text._MAX_CACHE_BYTES", 1)
    reader = InstructionEncoder(spec, 8)
    reader.precompute(texts, same_length=False)
    reader._frozen._model.register_forward_hook(lambda *_: passes.append(1))
    prepared = reader.prepare(batch)
    assert len(passes) == (0 if room else 1)
    for tokens, real, expected in zip(prepared["text"], prepared["text_mask"], alone, strict=True):
        torch.testing.assert_close(tokens[real], expected)
        assert not tokens[~real].any()


def test_a_compiled_step_gets_one_length_of_text_and_the_same_meaning():
    words, batch = InstructionEncoder(SPEC, 8), {"instruction": ["turn left", "stack"]}
    before = words(words.prepare(batch))[1]
    words.precompute(["stack", "lift the red cup slowly", "turn left"], same_length=True)
    assert words.prepare(batch)["text_mask"].int().tolist() == [[1, 1, 0, 0, 0], [1, 0, 0, 0, 0]]
    torch.testing.assert_close(words(words.prepare(batch))[1], before)


def test_words_keep_their_order_in_any_script():
    words = InstructionEncoder(SPEC, 8)
    texts = ["red on blue", "blue on red", "", "拿起红块", "拿起蓝块", "long " * 999, "Red, on  BLUE!"]
    *distinct, same = words(words.prepare({"instruction": texts}))[1]
    assert torch.pdist(torch.stack(distinct)).min() > 0.01
    assert torch.equal(same, distinct[0])


@pytest.mark.slow
def test_flow_on_latents_observes_the_present_alone_and_learns_the_future(tmp_path, store, capsys):
    wan.save_vae(tmp_path / "Wan2.1_VAE.pth")
    wan.save_text_encoder(tmp_path)
    layer = {"latents": "clip", "vae": tmp_path, "text_encoder": tmp_path, "latent_size": "16x32", "no_frames": True}
    built = build(Recording(tmp_path / "source", (7, 6, 2)), store, chunk=8, val_episodes=2, **layer)
    options = {"observe": "latents", "predict_latents": 1, "text_encoder": "stored", "steps": 40, "log_freq": 10}
    run = fit(built, tmp_path / "run", policy="flow", **QUICK | options).run
    assert metrics(run)[-1]["latent_loss"] < 0.9 * metrics(run)[0]["latent_loss"]

    robot, batch = load_policy(run), first_batch(built, layer="clip", cameras=[])
    policy, latent = robot.model.requires_grad_(False), batch["latent"]
    loss, actions = outputs(policy, batch)
    is_future = torch.tensor([False, True, True]).expand(latent.shape[:4])
    other_loss, other_actions = outputs(policy, batch | {"latent": scrambled(latent, is_future)})
    assert torch.equal(other_actions, actions)
    assert not torch.allclose(other_loss, loss)
    assert not torch.allclose(outputs(policy, batch | {"latent": scrambled(latent, ~is_future)})[1], actions)
    is_pad = batch["latent_is_pad"][:, None, None].expand(latent.shape[:4])
    torch.testing.assert_close(outputs(policy, batch | {"latent": scrambled(latent, is_pad)})[0], loss)
    assert policy.predict_future(policy.prepare(batch)).shape == latent[:, :, :, 1:].shape == (12, 2, 16, 2, 2, 4)
    seen = {"latent": latent[0, :, :, 0], "prompt_emb": batch["prompt_emb"][0], "state": batch["raw_state"][0]}
    assert np.isfinite(robot.chunk(seen)).sum() == 8 * 5

    scoring = ["eval", str(run), "--plot", str(tmp_path / "plot.png"), "--data"]
    upright = build(tmp_path / "source", tmp_path / "upright", val_episodes=2, **layer | {"latent_size": "32x16"})
    assert (main([*scoring, built.ref]), main([*scoring, upright.ref])) == (0, 2)
    assert "and the layer has (2, 16, 3, 4, 2)" in capsys.readouterr().err


@pytest.mark.slow
def test_eval_scores_and_films(arm, tmp_path, store, capsys):
    record(tmp_path / "source", 3)
    run = fit(build(tmp_path / "source", store), tmp_path / "run", **QUICK).run
    video = tmp_path / "film.mp4"
    assert main(["eval", str(run), "--episodes", "2", "--action-steps", "8", "--video", str(video), "--json"]) == 0
    score = json.loads(capsys.readouterr().out)
    with av.open(video) as film:
        assert len(list(film.decode())) == score["episodes"] * score["mean_steps"]
    assert score["success_rate"] == score["mean_return"] == 0
    for env, message in (("Absent-v0", "cannot make"), ("CartPole-v1", "dictionaries with")):
        assert main(["eval", str(run), "--env", env]) == 2
        assert message in capsys.readouterr().err
