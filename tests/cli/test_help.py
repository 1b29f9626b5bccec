"""What `--help` says is true, for every command, and a wrong name gets a suggestion only if one is close."""

import json
import re
import shlex
import subprocess
import sys
from dataclasses import MISSING, fields

import pytest

from roboshard import Augment, ConfigError, ShardLoader
from roboshard.cli.main import command_names, find_command
from roboshard.config import settings
from roboshard.errors import suggest
from roboshard.loaders.batching.delivery import OutputOptions
from roboshard.loaders.integrations.lerobot_folder.pointer import FolderOptions
from roboshard.loaders.options import OrderOptions, ReadOptions, ViewOptions
from roboshard.pipeline.recipe import Recipe
from roboshard.train.deploy.evaluation import UNSEEN
from roboshard.train.loop import loader_options
from roboshard.train.loop.config import TrainConfig
from roboshard.train.rl.config import PPOConfig, RunConfig
from testkit.support import ROOT, build

LOADER_OPTIONS = (ViewOptions, OrderOptions, ReadOptions, OutputOptions)

# The dataclasses in which a command's flags end up. If two have a field of one name, the first counts.
SETTINGS = {
    "build": (Recipe,),
    "doctor": (Recipe,),
    "bench": LOADER_OPTIONS,
    "lerobot": (FolderOptions,),
    "train": (TrainConfig, *LOADER_OPTIONS),
    "ppo": (RunConfig, PPOConfig),
}

every_command = pytest.mark.parametrize("name", command_names())


@pytest.fixture(autouse=True)
def _terminal_of_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def parser_of(name):
    return find_command(name).make_parser(f"roboshard {name}")


def help_by_flag(name):
    """The text that the printed help has for each flag, on one line."""
    entries = re.findall(r"^  (--[a-z-]+)(.*(?:\n {3,}.*)*)", parser_of(name).format_help(), re.MULTILINE)
    return {flag: " ".join(text.split()) for flag, text in entries}


def shown_default(text):
    match = re.search(r"Default: (.*)\.$", text)
    return match[1] if match else None


def setting_fields(name):
    return {field.name: field for cls in reversed(SETTINGS.get(name, ())) for field in fields(cls)}


@every_command
def test_the_examples_as_printed_are_accepted(name):
    _, examples = parser_of(name).format_help().split("\nexamples:\n")
    lines = [shlex.split(line, comments=True) for line in examples.replace("\\\n", "").splitlines()]
    calls = [words for words in lines if words]
    assert 1 <= len(calls) <= 2
    for words in calls:
        assert words[:2] == ["roboshard", name]
        arguments = find_command(name).parse(name, words[2:])
        for cls in SETTINGS.get(name, ())[:2]:
            settings.parse(cls, vars(arguments))


@every_command
def test_each_default_is_shown_and_is_the_real_one(name):
    texts = help_by_flag(name)
    known_fields = setting_fields(name)
    for action in parser_of(name)._actions:
        if not action.option_strings or action.nargs == 0:  # a positional argument or a switch
            continue
        flag = action.option_strings[0]
        assert texts[flag].count("Default:") <= 1, flag
        shown = shown_default(texts[flag])
        field = known_fields.get(action.dest)
        if action.default:
            assert shown == str(action.default), flag
        elif field and field.default not in (None, (), MISSING):
            assert field.metadata["parse"](flag, shown) == field.default, flag
        elif action.dest.startswith("augment_"):
            default = getattr(Augment(), action.dest.removeprefix("augment_"))
            assert (None if shown is None else float(shown)) == default, flag


def test_giving_builds_defaults_as_shown_changes_nothing(recording, store):
    """These defaults are None in `Recipe`, and are filled in by the build."""
    texts = help_by_flag("build")
    keys = ("jpeg_quality", "jpeg_chroma", "val_ratio", "normalize", "tag")
    shown = {key: shown_default(texts[settings.flag(key)]).split(",")[0] for key in keys}
    assert build(recording, store, codec="jpeg", **shown).id == build(recording, store, codec="jpeg").id
    assert [path.name for path in (store / "tags").iterdir()] == [shown["tag"]]


def test_eval_shows_the_seed_that_it_starts_from():
    assert shown_default(help_by_flag("eval")["--seed"]) == str(UNSEEN)


@every_command
def test_flags_are_explained_in_sentences_and_in_small_groups(name):
    parser = parser_of(name)
    assert parser.format_help().startswith(f"usage: roboshard {name} ")
    for group in parser._action_groups:
        assert len(group._group_actions) <= 10, group.title
    for action in parser._actions:
        if action.dest != "help":
            assert action.help.endswith("."), action.dest
            assert not action.help[0].islower(), action.dest


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("build", settings.keys(Recipe)),
        ("ppo", settings.keys(RunConfig, PPOConfig)),
        ("train", [key for key in settings.keys(TrainConfig) if key != "loader"] + loader_options.KEYS),
    ],
)
def test_no_setting_is_left_out_of_the_groups(name, keys):
    assert {settings.flag(key) for key in keys} <= help_by_flag(name).keys()


@pytest.mark.parametrize("name", ["build", "doctor"])
def test_the_presets_that_are_listed_are_the_valid_ones(name, recording, store):
    with pytest.raises(ConfigError) as refusal:
        build(recording, store, preset="unheard_of")
    valid = re.search(r"Choose from: (.*)\.", str(refusal.value))[1]
    listed = re.search(r"The presets are: ([^.]*)\.", " ".join(parser_of(name).format_help().split()))[1]
    assert sorted(listed.split(", ")) == sorted(valid.split(", "))


@pytest.mark.slow
def test_help_imports_no_heavy_library():
    script = """
import json, sys
from roboshard.cli.main import command_names, find_command, main
main(["--help"])
after_overview = list(sys.modules)
for name in command_names():
    find_command(name).make_parser(name).format_help()
print(json.dumps([after_overview, list(sys.modules)]))
"""
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    after_overview, after_all = map(set, json.loads(out.splitlines()[-1]))
    assert not after_overview & {"roboshard.pipeline", "roboshard.loaders", "roboshard.train"}
    assert not after_all & {"torch", "ray", "gymnasium", "tensorflow_datasets", "transformers", "fastapi", "zarr"}


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(path.name for path in (ROOT / "jobs").glob("*.py")))
def test_a_job_script_has_help_with_an_example(script):
    done = subprocess.run([sys.executable, ROOT / "jobs" / script, "--help"], capture_output=True, text=True)
    assert done.stdout.startswith(f"usage: {script} "), done.stderr
    assert f"\n  {script} " in done.stdout.split("\nexamples:\n")[1]


@every_command
def test_a_misspelt_command_or_flag_is_recognized_and_a_far_one_is_not(name, run):
    assert f"Did you mean {name!r}?" in run(name + name[-1])[2]

    command = find_command(name)
    valid_call = shlex.split(command.examples[0].arguments)
    for flag in parser_of(name).flag_names():
        with pytest.raises(ConfigError, match=re.escape(f"Did you mean {flag!r}?")):
            command.parse(name, [f"{flag}q=1", *valid_call])
    for flag in ("--verbose", "--overwrite", "--input", "--quiet", "--resolution"):
        with pytest.raises(ConfigError, match="does not take") as refusal:
            command.parse(name, [flag, *valid_call])
        assert "Did you mean" not in str(refusal.value)


@pytest.mark.parametrize("wrong", ["convert", "list", "push", "run", "inspect", "delete", "test", "replay", "help"])
def test_a_far_off_command_gets_no_suggestion(run, wrong):
    err = run(wrong)[2]
    assert "Choose from: bench, build" in err
    assert "Did you mean" not in err


@pytest.mark.parametrize(
    "options",
    [{"preset": "aloha"}, {"preset": "robomimic"}, {"cameras": "right"}, {"codec": "png"}, {"resolution": 224}],
)
def test_a_far_off_name_in_a_build_gets_no_suggestion(recording, store, options):
    with pytest.raises(ConfigError, match="Choose from") as refusal:
        build(recording, store, **options)
    assert "Did you mean" not in str(refusal.value)


@pytest.mark.parametrize("options", [{"cameras": ["right"]}, {"split": "test"}, {"windows": {"pixels": [0]}}])
def test_a_far_off_name_in_the_loader_gets_no_suggestion(arm, options):
    with pytest.raises(ConfigError, match="Choose from") as refusal:
        ShardLoader(arm, 4, framework="numpy", **options)
    assert "Did you mean" not in str(refusal.value)


@pytest.mark.parametrize(
    ("wrong", "meant"),
    [
        ("wirst", "wrist"),
        ("WRIST", "wrist"),
        ("batch-size", "batch_size"),
        ("bacth_sise", "batch_size"),
        ("batch", "batch_size"),
        ("workers", "num_workers"),
        ("waste", None),
        ("patch_side_px", None),
        ("size", None),
        ("observation.images.side", None),
        ("", None),
        ("w" * 100_000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_counts_as_close(wrong, meant):
    names = ["wrist", "batch_size", "num_workers", "observation.images.top"]
    question = f"Did you mean {meant!r}? " if meant else ""
    assert suggest(wrong, names) == f"{question}Choose from: {', '.join(names)}."
