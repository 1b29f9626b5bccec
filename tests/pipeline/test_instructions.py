"""Which text is the instruction: the default where it can be trusted, the one candidate, or what the user names."""

import json

import h5py
import pytest
import zarr

from roboshard import ConfigError, SourceError
from roboshard.store import load_version
from testkit.recordings import TASKS, Recording, write_table
from testkit.support import LEROBOT, assert_right, build, needs_shared, tar_samples
from tests import formats
from tests.formats import SAID, TEXTS

OTHERS = ("go to the left side", "go to the right side", "stay where you are")
REMARKS = ["fold the towel", "open the door", "wipe the table", "pour the tea"]


def said(ref):
    return [sample["json"]["instruction"] for sample in tar_samples(ref).values()]


def by_episode(recording, texts):
    return [text for text, length in zip(texts, recording.lengths, strict=True) for _ in range(length)]


def add_field(recording, name, values):
    recording.edit_records(lambda records: [r | {name: value} for r, value in zip(records, values, strict=True)])


@pytest.mark.slow
@pytest.mark.parametrize("format", formats.WRITERS)
def test_where_the_default_is_blank(format, tmp_path, store):
    def source(name, **texts):
        return formats.write(format, tmp_path / name, texts)

    one = source("one", prompt=TEXTS, file_path=("/data/a b", "/data/c d", "/data/e f"), building=OTHERS)
    assert said(build(one, store, preset="none")) == SAID
    assert set(said(build(one, store, preset="none", instruction="none"))) == {""}
    assert said(build(source("alike", prompt=TEXTS, goal_text=TEXTS), store, preset="none")) == SAID

    two = source("two", prompt=TEXTS, goal_text=OTHERS)
    with pytest.raises(SourceError, match="is blank in 3 episode") as caught:
        build(two, store, preset="none")
    assert all(f"--instruction {name}: " in str(caught.value) for name in ("prompt", "goal_text"))
    assert said(build(two, store, preset="none", instruction="prompt")) == SAID

    with pytest.raises(SourceError, match="--instruction notes: 'go to the left side'"):
        build(source("unclear", notes=OTHERS), store, preset="none")
    with pytest.raises(ConfigError, match="Did you mean 'prompt'"):
        build(two, store, preset="none", instruction="promt")


def test_a_clean_dataset_hears_of_no_flag_and_naming_its_default_keeps_its_id(recording, store, caplog):
    add_field(recording, "remarks", REMARKS)
    clean = build(recording, store)
    assert_right(clean, recording)
    assert "--instruction" not in caplog.text
    assert {build(recording, store, instruction=name).id for name in ("task", "task_index")} == {clean.id}


@pytest.mark.parametrize("code", ["PnPCupToSink", "fold_towel", "task3"])
def test_a_code_name_gives_way_to_real_text(recording, store, code):
    recording.set_tasks(dict.fromkeys(TASKS, code), [[code]] * 4)
    assert set(said(build(recording, store))) == {code}
    add_field(recording, "remarks", REMARKS)
    assert said(build(recording, store)) == by_episode(recording, REMARKS)
    assert set(said(build(recording, store, instruction="task"))) == {code}


def test_a_replacement_never_costs_an_episode_its_own_instruction(tmp_path, store):
    recording = Recording(tmp_path / "source", (3, 3, 3, 3))
    recording.set_tasks(
        {0: "SplitA", 2: "SplitB", 5: "lift the cup"}, [["SplitA"], ["SplitB"], ["lift the cup"], ["SplitA"]]
    )
    add_field(recording, "remarks", [*REMARKS[:2], None, REMARKS[3]])
    with pytest.raises(SourceError, match="but not episode 2"):
        build(recording, store)


def test_rows_that_disagree_with_their_records(recording, store):
    recording.set_tasks(TASKS, [[TASKS[0]], ["Lift the CAFÉ cup."], [REMARKS[2]], [REMARKS[3]]])
    with pytest.raises(
        SourceError, match=r"(?s)In 2 episode.*such as 2.*--instruction tasks: 'wipe.*--instruction task:"
    ):
        build(recording, store)
    assert_right(build(recording, store, instruction="task"), recording)
    assert said(build(recording, store, instruction="tasks"))[-1] == REMARKS[3]
    recording.set_tasks(dict.fromkeys(TASKS, ""), [[text] for text in REMARKS])
    assert said(build(recording, store)) == by_episode(recording, REMARKS)
    recording.set_tasks(TASKS, [REMARKS[:2], *[[text] for text in REMARKS[1:]]])
    with pytest.raises(SourceError, match=r"episode 0: unknown task: its record lists 2 texts"):
        build(recording, store, instruction="tasks")


def test_task_numbers_subtasks_and_annotations(recording, store):
    def annotate(row):
        return row | {"annotation.human.goal": 5, "subtask_index": row["frame_index"] % 3 - 1, "quality": 7}

    recording.edit_all_rows(annotate)
    add_field(recording, "whole", [2, 2, 2, 2])
    subtasks = [{"subtask_index": 0, "subtask": "reach"}, {"subtask_index": 1, "subtask": "grasp"}]
    write_table(recording.root / "meta/subtasks.parquet", subtasks)
    modality = {"annotation": {"human.goal": {}, "human.coarse": {"original_key": "annotation.human.goal"}}}
    (recording.root / "meta/modality.json").write_text(json.dumps(modality))
    for name in ("annotation.human.goal", "human.goal", "human.coarse", "annotation.human.coarse"):
        assert set(said(build(recording, store, instruction=name))) == {TASKS[5]}
    assert set(said(build(recording, store, instruction="whole"))) == {TASKS[2]}
    assert said(build(recording, store, instruction="subtask"))[:4] == ["", "reach", "grasp", ""]
    with pytest.raises(SourceError, match=r"quality in data/.* uses task 7"):
        build(recording, store, instruction="quality")


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"annotation": 3}', '{"annotation": {"a": 1, "b": {"original_key": []}}}']
)
def test_a_malformed_modality_file_harms_nothing(recording, store, text):
    (recording.root / "meta/modality.json").write_text(text)
    assert_right(build(recording, store), recording)


def test_language_columns(tmp_path, store):
    def row_of(style, content, timestamp):
        return {"role": "assistant", "content": content, "style": style, "timestamp": timestamp}

    recording = Recording(tmp_path / "source", (5,))
    persistent = [row_of("subtask", "grasp", 0.30000001), row_of("plan", "all", 0.0), row_of("subtask", "reach", 0.1)]
    event = [{"role": "user", "content": "slower", "style": "interjection"}]
    recording.edit_all_rows(
        lambda row: row | {"language_persistent": persistent, "language_events": event * (row["frame_index"] == 2)}
    )
    assert_right(build(recording, store), recording)
    assert said(build(recording, store, instruction="subtask")) == ["", "reach", "reach", "grasp", "grasp"]
    assert said(build(recording, store, instruction="language_persistent.plan")) == ["all"] * 5
    assert said(build(recording, store, instruction="language_events.interjection")) == ["", "", "slower", "", ""]


@needs_shared
def test_lerobots_own_subtasks_and_groots_annotations(store):
    expected = ["reach for the cube"] * 5 + ["close the gripper"] * 5 + ["lift the cube"]
    assert said(build(LEROBOT / "language-v30", store, instruction="subtask", cameras="none"))[:11] == expected
    gr1 = load_version(build(LEROBOT / "gr1-v20", store, instruction="human.coarse_action", cameras="none"))
    assert [text.split()[0] for text in gr1.instructions()] == ["pick"] * 5


def test_appended_episodes_take_the_same_instruction(recording, store):
    add_field(recording, "remarks", REMARKS)
    first = build(recording, store, instruction="remarks", episodes="0:2")
    assert said(build(recording, store, append_to=first, episodes="2:")) == by_episode(recording, REMARKS)


@pytest.mark.parametrize(
    ("name", "value"),
    [("annotator", "José"), ("table_texture", "wood"), ("task_status", "not done"), ("language", "English")],
)
def test_a_remark_on_something_else_is_no_instruction(tmp_path, store, name, value):
    assert set(said(build(formats.write("hdf5", tmp_path / "source", {name: [value] * 3}), store))) == {""}


@pytest.mark.parametrize("name", ["command_space", "description"])
def test_text_under_a_doubtful_name_is_not_taken_unasked(tmp_path, store, name):
    with pytest.raises(SourceError, match=f"--instruction {name}: 'joint velocity'"):
        build(formats.write("hdf5", tmp_path / "source", {name: ["joint velocity"] * 3}), store)


@pytest.mark.parametrize("where", ["root", "group", "list"])
def test_wherever_an_hdf5_file_keeps_it(tmp_path, store, where):
    path = formats.write_demos(tmp_path / "demos.hdf5", {"action": formats.ACTION})
    with h5py.File(path, "a") as file:
        for demo in file["data"].values():
            if where == "group":
                demo.create_group("metadata").attrs["language_instruction"] = TEXTS[0]
            if where == "list":
                demo.attrs["instruction"] = list(TEXTS)
        if where == "root":
            file["language_instruction"] = TEXTS[0]
    if where == "list":
        with pytest.raises(SourceError, match="--instruction instruction/1: 'ouvre le tiroir'"):
            build(path, store)
    assert set(said(build(path, store, instruction="instruction/0" if where == "list" else None))) == {TEXTS[0]}


def test_a_buffers_attribute(tmp_path, store):
    source = formats.write("zarr", tmp_path / "source")
    zarr.open_group(source).attrs["instruction"] = TEXTS[1]
    assert set(said(build(source, store))) == {TEXTS[1]}
