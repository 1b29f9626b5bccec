"""RLDS builds, and latent layers."""

import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from unittest import mock

import av
import simplejpeg

from benchmarks.building import FLAGS, timed_build
from benchmarks.datasets import G1, WORK
from benchmarks.measure import Result, in_turns, per_second, rate
from benchmarks.memory import imports, peak
from roboshard import pipeline
from roboshard.machine import cores

EPISODES, STEPS, FILES = 240, 50, 8


def decode_and_resize(pictures):
    reformatter = av.video.reformatter.VideoReformatter()
    for data in pictures:
        frame = av.VideoFrame.from_ndarray(simplejpeg.decode_jpeg(data, fastdct=True), "rgb24")
        reformatter.reformat(frame, 224, 224, "rgb24", interpolation=FLAGS, threads=1)
    return len(pictures)


def records():
    """A schema, and an episode of g1-v30's frames as JPEG."""
    from testkit import rlds

    with av.open(str(next(G1.glob("videos/*/*/*.mp4")))) as video:
        frames = islice(video.decode(video=0), 0, 4 * STEPS, 4)
        pictures = [
            simplejpeg.encode_jpeg(frame.to_ndarray(format="rgb24"), 95, colorsubsampling="420") for frame in frames
        ]
    features = rlds.schema({"observation/image": (480, 640), "observation/state": 7, "action": 7})
    return features, {"length": STEPS, "observation/image": pictures}


def openx():
    from testkit import rlds

    features, episode = records()
    pictures = episode["observation/image"]
    source = rlds.write(WORK / "rlds", "g1", features, train=[[episode] * (EPISODES // FILES)] * FILES)
    store, steps = WORK / "rlds-store", EPISODES * STEPS
    with ProcessPoolExecutor(cores(), get_context("spawn")) as pool:
        list(pool.map(decode_and_resize, [pictures] * 4))
        bare, ours = in_turns(
            3,
            lambda: rate(lambda: sum(pool.map(decode_and_resize, [pictures] * EPISODES))),
            lambda: steps / timed_build(source, store, "--preset", "none"),
        )
    size = sum(path.stat().st_size for path in store.glob("shards/*")) / steps
    theirs = f"bare decode and resize on {cores()} cores: {bare:,.0f}/s"
    yield Result(f"build, RLDS, {steps:,} JPEGs of 480x640", per_second(ours, size), theirs, ours / bare, at_least=0.7)


def openx_memory():
    """From a file of 4 records to one of 160. A worker that held a file, or leaked records, would grow by 500 MB."""
    from testkit import rlds

    features, episode = records()

    def worker(records):
        folder = rlds.write(WORK / f"rlds-{records}", "g1", features, train=[[episode] * records])
        command = [
            "-m",
            "roboshard",
            "build",
            folder,
            WORK / f"rlds-store-{records}",
            "--preset",
            "none",
            "--workers",
            2,
        ]
        used = peak(command, lambda _, children: max(children, default=0))
        return used - imports("import loky, roboshard.pipeline.write.writer, roboshard.pipeline.sources.rlds.source")

    used = {records: worker(records) for records in (4, 40, 160)}
    what = f"memory of an RLDS worker, records of {sum(map(len, episode['observation/image'])) / 1e6:.0f} MB"
    for few, many, target in ((4, 40, None), (40, 160, 1.15)):
        ours, theirs = f"{used[many] / 1e6:.0f} MB with {many} in a file", f"{used[few] / 1e6:.0f} MB with {few}"
        yield Result(what, ours, theirs, used[many] / used[few], at_most=target)


def latents():
    """With seeded weights in the real architecture. The clock runs from when they are loaded to the build's end."""
    from roboshard.pipeline.latents import models
    from testkit import wan

    WORK.mkdir(exist_ok=True)
    wan.save_vae(WORK / "vae.pth", width=96)
    spans, encode = [], models.Vae.encode

    def timed(vae, videos):
        start = time.perf_counter()
        result = encode(vae, videos)
        spans.append(time.perf_counter() - start)
        return result

    def load(vae, real=models.Vae.load):
        model = real(vae)
        loaded.append(time.perf_counter())
        return model

    loaded = []
    options = {"latents": "clip", "vae": WORK / "vae.pth", "latent_size": 64, "latent_stride": 200, "no_frames": True}
    with mock.patch.object(models.Vae, "encode", timed), mock.patch.object(models.Vae, "load", load):
        pipeline.build(G1, WORK / "latents", progress=False, **options)
    total = time.perf_counter() - loaded[0]
    ours = f"{sum(spans):.1f} s encoding, on the {models.device()}"
    yield Result("a clip layer of g1-v30 at 64x64", ours, f"the build: {total:.1f} s", sum(spans) / total, at_least=0.9)
