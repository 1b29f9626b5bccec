"""Reviewing in Chromium, with slow and failing replies and double clicks: only what was seen and chosen is recorded."""

import shutil

import pytest
from playwright.sync_api import expect

from roboshard.store import load_version
from roboshard.store.marks import Correction, Marks
from testkit.recordings import Recording
from testkit.support import ROOT, build, flip_byte, read_all, shard_paths, wait_until
from tests.train.pages import DelayedResponses, button, expect_mark

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("review")
    return build(Recording(folder / "source", (9, 6, 4, *[2] * 57)), folder / "arm", val_ratio=0)


@pytest.fixture
def version(original, tmp_path):
    return load_version(shutil.copytree(original.store, tmp_path / "stores/arm"))


@pytest.fixture
def visit(page, console, version):
    return lambda *parts: page.goto(f"{console.url}#/datasets/arm/{'/'.join(map(str, parts))}")


def marks(version):
    return Marks.of_version(version).episodes


def row(page, number):
    return page.get_by_role("group", name=f"Episode {number}", exact=True)


def build_from_marks(page, version):
    button(page, "Build a version").click()
    expect(page.get_by_text("is built.")).to_be_visible()
    return load_version(f"{version.storage.location}@curated")


def test_a_double_click_marks_once_and_approves_no_unseen_page(page, visit, version):
    visit()
    page.get_by_label("Show").select_option("unmarked")
    button(row(page, 1), "Reject").dblclick(delay=150)
    expect_mark(row(page, 1), "Reject")
    button(page, "Approve the rest of this page").dblclick(delay=400)
    expect_mark(row(page, 24), "Approve")
    assert marks(version) == dict.fromkeys(range(25), "approved") | {1: "rejected"}

    button(page, "Next").click()  # 25 episodes have left the filtered list, and still none is skipped
    expect(page.locator("tbody a").first).to_have_text("Episode 25")
    Marks.beside(version).marking(version, [25], "held_out").save(version.storage)
    expect_mark(row(page, 25), "Hold out")  # someone else's mark moves no row
    button(row(page, 25), "Clear").click()
    expect_mark(row(page, 25), None)

    page.get_by_label("Collection target").fill("1,000")
    button(page, "Set").click()
    expect(page.get_by_text("24 of 1,000 approved")).to_be_visible()
    assert page.evaluate("scrollY") > 0
    page.get_by_role("link", name="Episode 49").click()
    expect(page.locator("h1")).to_contain_text("Episode 49")
    assert page.evaluate("scrollY") == 0


def test_keys_mark_the_episode_on_the_screen_on_a_slow_connection_and_a_failure_stays(page, visit, version):
    Marks().marking(version, [1], "approved").save(version.storage)
    visit(version.id, 0, "unmarked")
    expect(page.locator("h1")).to_contain_text("Episode 0")
    saving = DelayedResponses(page, "/marks$")
    loading = DelayedResponses(page, "episodes/2/steps")
    page.keyboard.type("aan")
    saving.wait()
    saving.release()
    loading.wait()
    expect_mark(page, "Approve")
    page.keyboard.press("H")
    expect_mark(page, "Hold out")
    loading.release()
    expect(page.locator("h1")).to_contain_text("Episode 2")
    assert marks(version) == {0: "held_out", 1: "approved"}

    page.may_fail = True
    page.route("**/marks", lambda route: route.abort(), times=1)
    page.keyboard.type("rn")
    expect(page.locator("h1")).to_contain_text("Episode 3")
    page.keyboard.press("r")
    expect_mark(page, "Reject")
    expect(page.get_by_role("alert")).to_contain_text("Episode 2 was not marked.")
    assert marks(version) == {0: "held_out", 1: "approved", 3: "rejected"}


def test_a_poll_that_was_overtaken_does_not_take_a_mark_back(page, visit):
    visit()
    expect(row(page, 0)).to_be_visible()
    polls = DelayedResponses(page, "api/stores/arm$")
    polls.wait()
    button(row(page, 0), "Approve").click()
    expect(page.locator(".tile.approved b")).to_have_text("1")
    watch = "tiles => new MutationObserver(() => (window.changed = true)).observe(tiles.parentNode, {childList: true})"
    page.locator(".tiles").evaluate(watch)
    with page.expect_request("**/api/stores/arm"):
        polls.release()
    assert page.evaluate("window.changed") is None


def test_a_hold_out_is_undone_where_the_store_opens_and_missed_where_a_version_lacks_it(page, visit, version):
    visit()
    for number in (2, 3, 8):
        button(row(page, number), "Hold out").click()
    page.get_by_label("Take unmarked").check()
    first = build_from_marks(page, version)
    page.reload()
    for number in (2, 3, 8):
        button(row(page, number), "Clear").click()
    button(row(page, 5), "Reject").click()
    expect(page.get_by_text("is built.")).to_be_hidden()  # that build was made from other marks
    page.get_by_label("Take unmarked").check()
    second = build_from_marks(page, version)
    assert (first.numbers("val").tolist(), second.numbers("val").tolist()) == ([2, 3, 8], [])

    page.get_by_text("Compare two versions").click()
    for before, after, rows in [
        (first, second, ["Removed15", "Moved to training32\N{EN DASH}3, 8"]),
        (version, first, ["Moved to validation32\N{EN DASH}3, 8"]),
    ]:
        page.get_by_label("Before").select_option(before.id)
        page.get_by_label("After").select_option(after.id)
        button(page, "Compare").click()
        expect(page.locator(".difference > table tbody tr")).to_have_text(rows)

    button(row(page, 5), "Hold out").click()
    visit(second.id)
    expect(page.locator(".notice")).to_contain_text("Held-out episodes that this version lacks")
    page.get_by_role("link", name="Open a version that has them").click()
    expect_mark(row(page, 5), "Hold out")


def test_a_correction_outlasts_the_language_and_the_next_build_applies_it(page, visit, version, run, tmp_path):
    text = 'null: ${HOME} <b>"拿起"</b> and run'
    visit(version.id, 0)
    page.get_by_label("New instruction").press_sequentially(text)
    page.get_by_label("Frame", exact=True).fill("2")
    expect(page.locator(".position")).to_have_text("2 / 8")
    button(page, "Start here").click()
    page.get_by_label("Last to keep").fill("9")
    page.may_fail = True
    button(page, "中文").click()
    button(page, "保存").click()
    expect(page.get_by_role("alert")).to_contain_text("片段 0 未能修正。 请在第 0\N{EN DASH}8 帧之间选择")
    button(page, "English").click()
    page.get_by_label("Last to keep").fill("6")
    button(page, "Save").click()
    expect(page.get_by_role("status")).to_have_text("Saved")
    assert marks(version) == {}  # letters that are typed into a field are not the viewer's shortcuts
    page.keyboard.press("a")
    page.get_by_role("link", name="arm").click()
    expect(page.locator("tbody tr").first).to_contain_text(f"{text}corrected")
    curated = build_from_marks(page, version)
    samples = read_all(curated)
    assert (samples["raw_action"][:, 0].tolist(), set(samples["instruction"])) == ([2, 3, 4, 5, 6], {text})
    assert run("copy", curated, tmp_path / "copy")[0] == 0
    copy = load_version(f"{tmp_path}/copy@{curated.id}")
    assert Marks.beside(copy).corrections_on(copy) == {0: Correction(text, 2, 7)}


def test_a_damaged_episode_can_be_rejected_and_left_and_says_so_in_chinese(page, visit, version):
    flip_byte(shard_paths(version)[0], int(version.index.span(0, 1)["offset"][0, 0]))
    page.may_fail = True
    visit(version.id, 0)
    expect(page.locator(".notice")).to_contain_text("is missing or damaged")
    expect(page.locator(".notice")).not_to_contain_text("roboshard verify")
    button(page, "中文").click()
    expect(page.locator(".notice")).to_have_text("存储的数据缺失或已损坏。 英文原文", use_inner_text=True)
    button(page, "拒绝").click()
    button(page, "下一个").click()
    expect(page.locator(".position")).to_have_text("0 / 5")
    assert wait_until(lambda: marks(version)) == {0: "rejected"}


@pytest.mark.parametrize("language", ["en", "zh"])
def test_depth_is_shown_and_a_phone_cuts_nothing_off(page, console, tmp_path, language):
    version = load_version(shutil.copytree(ROOT / "tests/released/format-2", tmp_path / "stores/deep"))
    page.add_init_script(f"localStorage.setItem('language', '{language}')")
    page.set_viewport_size({"width": 360, "height": 700})
    viewer = f"datasets/deep/{version.id}/{version.episodes['number'][0]}"
    for address in ("datasets", "datasets/deep", "new", "runs", viewer):
        page.goto(f"{console.url}#/{address}")
        expect(page.locator("main[aria-busy=false] .card").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    expect(page.locator("figcaption").last).to_contain_text("depth" if language == "en" else "深度")
    pixels = "canvas => [...canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data]"
    assert max(page.locator("canvas").last.evaluate(pixels)[1::4]) > 200  # green, for a middling distance
    assert page.locator("[type=range]").bounding_box()["width"] > 280
    page.locator(".legend .faint").first.evaluate("name => (name.textContent = 'left_shoulder_pitch_joint.'.repeat(3))")
    assert page.locator(".legend *").evaluate_all(
        "all => all.every((each) => each.scrollWidth <= each.clientWidth + 1)"
    )
