"""ACT, exported to LeRobot."""

import numpy as np
import pytest

from roboshard.cli.main import main
from roboshard.store import load_version
from roboshard.train import fit, load_policy
from testkit import peers
from testkit.recordings import Recording
from testkit.support import ROOT, build, needs_lerobot

QUICK = {"size": "tiny", "batch_size": 2, "steps": 3, "eval_freq": 0, "num_workers": 1}


@pytest.mark.slow
@needs_lerobot
def test_lerobot_loads_it_strictly_and_gives_the_same_actions(arm, rover, tmp_path):
    still = Recording(tmp_path / "source", (9,))  # one instruction, and a state dimension that never moves
    still.edit_all_rows(lambda row: row | {"observation.state": [*row["observation.state"][:2], 0.5]})
    plain = build(still, tmp_path / "still")
    # The slots reverse the dimensions, so a batch has them in another order than the robot does.
    manifest = load_version(plain).manifest
    slots = {"state_slots": manifest.state.names[::-1], "action_slots": manifest.action.names[::-1]}
    cases = {
        "base": (plain, {"size": "base", "backbone_weights": "none", "lr": 1e-4}, {}),
        "tiny": (plain, {"normalize": "quantile"}, {}),
        "slots": (plain, slots, {}),
        "mixture": ([arm, rover], {}, {"dataset": "rover", "instruction": "turn left"}),
    }
    rng = np.random.default_rng(0)
    expected = {}
    for name, (refs, options, flags) in cases.items():
        run = fit(refs, tmp_path / f"{name}-run", **QUICK | options).run
        arguments = [f"--{key}={value}" for key, value in flags.items()]
        assert main(["export-policy", str(run), str(tmp_path / name), "--format", "lerobot", *arguments]) == 0
        robot = load_policy(run, dataset=flags.get("dataset"))
        cameras = [names[1] for names in robot.preprocessor.cameras.values() if names]
        images = {camera: rng.integers(256, size=(3, 32, 64, 3), dtype=np.uint8) for camera in cameras}
        states = rng.normal(size=(3, robot.preprocessor.state.width)).astype(np.float32)
        expected[name] = [
            robot({"images": {k: v[step] for k, v in images.items()}, "state": states[step], **flags})
            for step in range(3)
        ]
        given = {camera: value.transpose(0, 3, 1, 2) / np.float32(255) for camera, value in images.items()}
        np.savez(tmp_path / f"{name}.npz", **given, **{"observation.state": states})
    peers.run(ROOT / "tests/lerobot_actions.py", *(tmp_path / name for name in cases), cache=tmp_path)
    for name in cases:
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), expected[name], atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [({"policy": "flow"}, "only act"), ({}, "Give --instruction"), ({"relative": True}, "relative actions")],
)
def test_what_lerobot_would_get_wrong_is_refused(rover, tmp_path, capsys, options, message):
    run = fit(rover, tmp_path / "run", **QUICK | options).run
    assert main(["export-policy", str(run), str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
