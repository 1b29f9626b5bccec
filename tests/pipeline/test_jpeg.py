"""--jpeg-quality and --jpeg-chroma."""

import io
import tarfile

import pytest
from PIL import Image, JpegImagePlugin

from roboshard import ConfigError
from roboshard.store import load_version
from testkit.support import build, shard_paths

FINE = {"codec": "jpeg", "jpeg_quality": 98, "jpeg_chroma": 444}


def jpegs(ref):
    files = []
    for path in shard_paths(ref):
        with tarfile.open(path) as tar:
            files += [tar.extractfile(member).read() for member in tar if member.name.endswith(".jpg")]
    return sorted(files)


def settings_of(file):
    picture = Image.open(io.BytesIO(file))
    return picture.quantization, JpegImagePlugin.get_sampling(picture)


def as_pillow_would(quality, subsampling):
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "jpeg", quality=quality, subsampling=subsampling)
    return settings_of(file.getvalue())


def test_the_files_have_the_settings_and_the_defaults_keep_their_id(recording, store):
    default, fine = build(recording, store, codec="jpeg"), build(recording, store, **FINE)
    assert all(settings_of(file) == as_pillow_would(95, "4:2:0") for file in jpegs(default))
    assert all(settings_of(file) == as_pillow_would(98, "4:4:4") for file in jpegs(fine))
    assert build(recording, store, codec="jpeg", jpeg_quality=95, jpeg_chroma="420").id == default.id
    assert not any(key.startswith("jpeg_") for key in load_version(default).manifest.recipe)
    assert load_version(fine).manifest.recipe.items() >= {"jpeg_quality": 98, "jpeg_chroma": "444"}.items()
    sizes = [build(recording, store, dry_run=True, codec="jpeg", jpeg_quality=q).bytes["jpeg"] for q in (10, 100)]
    assert sizes[0] < sizes[1]


def test_a_version_passes_its_settings_on_unless_told_otherwise(recording, store, tmp_path):
    fine = build(recording, store, **FINE)
    assert jpegs(build(fine.ref, tmp_path / "same")) == jpegs(fine)
    coarse = build(fine.ref, tmp_path / "coarse", jpeg_quality=50)
    assert settings_of(jpegs(coarse)[0]) == as_pillow_would(50, "4:4:4")
    assert load_version(build(fine.ref, tmp_path / "raw", codec="raw")).manifest.codec == "raw"


def test_appended_episodes_get_the_same_settings(recording, store):
    first = build(recording, store, episodes="0:2", val_ratio=0, **FINE)
    with pytest.raises(ConfigError, match="have --jpeg-quality 90, and the version that they join has 98"):
        build(recording, store, episodes="2:", append_to=first.ref, jpeg_quality=90)
    grown = jpegs(build(recording, store, episodes="2:", append_to=first.ref))
    assert len(grown) > len(jpegs(first))
    assert all(settings_of(file) == as_pillow_would(98, "4:4:4") for file in grown)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jpeg_quality": 90}, "--jpeg-quality needs --codec jpeg"),
        ({"codec": "jpeg", "jpeg_quality": 0}, "from 1 to 100"),
        ({"codec": "jpeg", "jpeg_chroma": 422}, "--jpeg-chroma cannot be 422"),
    ],
)
def test_wrong_settings(arm_recording, store, options, message):
    with pytest.raises(ConfigError, match=message):
        build(arm_recording, store, **options)
