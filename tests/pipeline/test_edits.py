"""Correcting episodes from a table, and trimming them."""

import contextlib
import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roboshard import ConfigError
from roboshard.config.episode_table import as_cell, print_table, read_table
from roboshard.store import load_version
from roboshard.store.marks import Marks
from testkit.recordings import Recording, shown_in
from testkit.support import build, read_all
from tests.days import Day, steps_of

CLEAN = 'episode,instruction,start,stop,drop\n1,"pick, then place the café cup",2,7,\n3,,,,yes\n4,,,5,\n6,wave,,,\n'
SAID = {1: "pick, then place the café cup", 6: "wave"}
PICK = SAID[1]
SAVED = {
    "semicolons": f"Episode;Instruction;Start;Stop;DROP\r\n1;{PICK};2;7;FALSE\r\n3;;;;TRUE\r\n4;;;5;\r\n6;wave;;;\r\n",
    "tabs": f"\ufeffepisode\tdrop\tstop\tstart\tinstruction\n6\t\t\t\twave\n4\t\t5\n3\tx\n1\t\t7\t2\t{PICK}",
    "a title and empty rows": "Fixes for episode 1, 3 and 4,,\nEpisode,,\n,,\n\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
    "Excel's hint, and old line ends": "sep=,\r" + CLEAN.replace("\n", "\r"),
    "spaces, decimals and empty columns": (
        f', episode , instruction, start, stop, drop,,\n, 1.0, "{PICK}", 2.0, 7.0, 0,,\n'
        ",3,,,,1\n,4,,0,5,no\n,6, wave ,,\n,7,,,,"
    ),
    "bars": f"episode|instruction|start|stop|drop|note\n1|{PICK}|2|7||shaky\n3||||Y|\n4|||5||\n6|wave||||\n6|wave||||",
}


@pytest.fixture(scope="module")
def edited(week, tmp_path_factory):
    folder = tmp_path_factory.mktemp("edited")
    (folder / "edits.csv").write_text(CLEAN)
    return build(week, folder / "arm", fps=10, edits=folder / "edits.csv", val_ratio=0)


@pytest.fixture
def table(tmp_path):
    def write(text):
        (tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "table.csv"

    return write


def test_a_range_is_cut_before_chunks_and_statistics(edited):
    found = steps_of(edited, SAID)
    assert (sorted(found), found[1], found[4]) == ([0, 1, 2, 4, 5, 6, 7], [*range(1102, 1107)], [*range(2100, 2105)])
    kept = [serial for own in found.values() for serial in own]
    assert load_version(edited).manifest.action.dimensions[0].mean == pytest.approx(np.mean(kept))
    batch = read_all(edited, episodes=1, normalize="none", chunk=8)
    assert batch["action_chunk"][0, :, 0].tolist() == [1102, 1103, 1104, 1105, 1106, 1106, 1106, 1106]


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_gives_the_same_id(edited, week, table, store, way):
    assert build(week, store, fps=10, edits=table(SAVED[way]), val_ratio=0).id == edited.id


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("episode,drop\n\n9,yes", "line 3: there is no episode 9; the dataset's episodes are 0:3"),
        ("title\nepisode,instrution\n1,x", "line 2: there can be no column 'instrution'. Did you mean 'instruction'"),
        ("episode,instruction\n1,pick, then place", "line 2: 'then place' is in no column"),
        ('episode,instruction\n1,"pick\n2,place', "line 2: a quote is not closed"),
        ("episode,stop\n1,4\n1,5", "line 3: episode 1 also has another row"),
        ("episode,stop\n1,10", "line 2: episode 1 has frames 0 to 8 here"),
        ("episode,start\n1,9", "line 2: episode 1 has frames 0 to 8 here"),
        ("episode,start,stop\n1,4,4", "line 2: no step is left"),
        ("episode,start\n1,0.5", "line 2: start must be a whole number"),
        ("episode,drop\n1,maybe", "line 2: drop must be true or false"),
        ("episode,drop\n,yes", "line 2: the episode must be a whole number"),
        ("1,yes\nepisode,drop\n2,yes", "line 1: this row is above the header"),
        ("episode,stop,Stop\n1,2,3", "line 1: there are two columns 'stop'"),
        ("1,yes", "no row is a header"),
        ("episode,instruction\n1,café".encode("cp1252"), "Save it as 'CSV UTF-8'"),
        ("episode,drop\n0,x\n1,x\n2,x", "the edits drop them all"),
    ],
)
def test_a_wrong_table_is_refused_with_its_line(week, table, store, text, message):
    with pytest.raises(ConfigError, match=message):
        build(week[0], store, edits=table(text))


def test_the_printed_table_changes_nothing_and_carries_the_edits_to_the_sources(edited, week, run, table, store):
    plain = build(week, store, fps=10, val_ratio=0)
    assert build(week, store, fps=10, val_ratio=0, edits=table(run("info", plain, "--episodes")[1])).id == plain.id
    printed = run("info", edited, "--episodes")[1]
    rows = list(csv.DictReader(io.StringIO(printed.removeprefix("\ufeff"))))
    assert (rows[3]["episode"], rows[3]["source"], rows[3]["source_episode"]) == ("4", str(week[1]), "1")
    assert build(week, store, fps=10, val_ratio=0, edits=table(printed + "3,,,,yes")).id == edited.id
    with pytest.raises(ConfigError, match="line 2: this row was printed for another episode"):
        build([week[1], week[0], week[2]], store, fps=10, edits=table("\n".join(printed.splitlines()[:2])))


def test_formulas_stay_text_and_several_instructions_stay_several(tmp_path, run, table, store):
    texts = {0: "=cmd|' /C calc'!A0", 2: "'+1 \x1b[2J\r\nnext ", 5: "@all"}
    recording = Recording(tmp_path / "source", (4, 20, 4))
    recording.set_tasks(texts, [[texts[0]], [texts[2]], [texts[5]]])
    built = build(recording, store)
    printed = run("info", built, "--episodes")[1]
    rows = list(csv.DictReader(io.StringIO(printed)))
    assert [row["instruction"] for row in rows] == ["'" + texts[0], "", "'@all"]
    assert rows[1]["note"].startswith("2 instructions: ")
    assert "\x1b" not in printed
    assert build(recording, store, edits=table(printed)).id == built.id
    changed = build(recording, store, edits=table("episode,instruction\n0,'=left\n2,-right"))
    assert set(read_all(changed, episodes="0,2")["instruction"]) == {"=left", "-right"}


@given(st.lists(st.text(), min_size=1, max_size=3))
def test_any_text_comes_back_from_a_table(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
        print_table([{"episode": number, "instruction": text} for number, text in enumerate(texts)])
    assert [row.cells.get("instruction", "") for row in read_table(path).rows] == list(map(as_cell, texts))
    with path.open(encoding="utf-8-sig", newline="") as file:
        assert not any(cell.startswith(tuple("=+-@\t\r")) for row in csv.reader(file) for cell in row)


def test_diff_shows_what_the_edits_did(edited, week, run, store):
    printed = run("diff", build(week, store, fps=10, val_ratio=0), edited)[1]
    assert "removed: 3 (1)" in printed
    assert "episode 1: frames '0:9' -> '2:7'" in printed
    assert "episode 6: instruction 'turn left' -> 'wave'" in printed
    assert "edits: None -> 1,3:5,6" in printed


def test_an_edit_mends_what_it_cuts_off_or_drops(tmp_path, store):
    day = Day(tmp_path / "day", 1, lengths=(30, 30, 4), version=2)
    day.edit_rows(0, lambda rows: rows[0].update(action=[float("nan")] * 3))
    day.edit_rows(1, lambda rows: rows[-1].update(action=[1e9] * 3))
    day.data(2).write_bytes(b"")
    edits = [{"episode": 0, "start": 1}, {"episode": 1, "stop": 29}, {"episode": 2, "drop": True}]
    assert list(map(len, steps_of(build(day, store, edits=edits)).values())) == [29, 29]


def test_an_append_cannot_edit_what_is_there(week, store):
    build(week[0], store)
    with pytest.raises(ConfigError, match="an append cannot change episode 1"):
        build(week[1], store, append_to=store, renumber=True, edits=[{"episode": 1, "drop": True}])


def test_marks_follow_an_episode_through_its_edits(week, store):
    version = load_version(build(week[0], store, val_episodes=1))
    Marks().marking(version, [1], "held_out").save(version.storage)
    edits = [{"episode": 1, "instruction": "other", "start": 4}]
    with pytest.raises(ConfigError, match="Episodes 1 are marked as held out"):
        build(week[0], store, edits=edits, val_episodes=2)
    corrected = load_version(build(week[0], store, edits=edits, val_episodes=1))
    assert Marks.of_version(corrected).episodes == {1: "held_out"}


def resting(folder, rewarded=None):
    """Episodes that wait, move and wait, with noise. One dimension is nothing but noise. The last never moves."""
    waits = [(5, 8), (0, 3), (7, 0), (40, 0)]
    recording, chance = Recording(folder, (40,) * 4, version=2), np.random.default_rng(0)

    def change(row):
        before, after = waits[row["episode_index"]]
        place = np.clip(row["frame_index"], before, 39 - after) - before if before < 40 else 0
        state = [float(place + chance.normal(0, 0.01)), 0.0, chance.normal(1.5, 0.002)]
        reward = float((row["episode_index"], row["frame_index"]) == rewarded)
        return row | {"observation.state": state, "action": [float(place)] * 5, "next.reward": reward}

    recording.edit_all_rows(change)
    return recording


def spans(ref):
    return [(first, first + length) for first, length in load_version(ref).episodes[["first_frame", "length"]].tolist()]


@pytest.mark.slow
def test_trim_idle_cuts_still_starts_and_ends_but_no_reward(tmp_path, store, caplog):
    built = build(resting(tmp_path / "source"), store, trim_idle=True)
    assert spans(built) == [(5, 32), (0, 37), (7, 40), (0, 40)]
    assert "Nothing moves in episodes 3" in caplog.text
    assert shown_in(read_all(built)["image"][0, 0]) == (5, 0)
    assert spans(build(resting(tmp_path / "late", rewarded=(0, 36)), store, trim_idle=True))[0] == (5, 38)
    with pytest.raises(ConfigError, match="needs a state"):
        build(tmp_path / "source", store, trim_idle=True, state="none")


def test_an_append_trims_as_its_version_did_and_knows_the_trimmed_episodes_again(tmp_path, store):
    source = resting(tmp_path / "source")
    build(source, store, trim_idle=True, episodes="0:2")
    assert spans(build(source, store, append_to=store, renumber=True, duplicates="skip"))[2:] == [(7, 40), (0, 40)]
