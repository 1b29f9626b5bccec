import os

import pytest
from hypothesis import settings

from roboshard.cli.main import main
from testkit import servers
from testkit.recordings import Recording
from testkit.support import build

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left alone with one at the end."""
    slow = ("test_pages", "test_gpu_check", "test_ray", "test_trainers", "test_real_data", "test_install")
    slow += ("test_remote", "test_soak", "test_s3")
    items.sort(key=lambda item: item.path.stem not in slow)


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """No test can find the user's cloud accounts, caches or cluster, and every client has keys and a local address."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "RAY_", "DROID_", "HF_TOKEN", "SLURM_", "ROBOSHARD_")):
                patch.delenv(name)
            if name in ("RANK", "WORLD_SIZE"):
                patch.delenv(name)
        variables = {
            "AWS_ACCESS_KEY_ID": "testkey",
            "AWS_SECRET_ACCESS_KEY": "testsecret",
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": home / "absent",
            "AWS_SHARED_CREDENTIALS_FILE": home / "absent",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), "127.0.0.1:9"),
            "XDG_CONFIG_HOME": home / "config",
            "HF_HOME": home / "hub",
            "ROBOSHARD_HOME": home / "roboshard",
        }
        for name, value in variables.items():
            patch.setenv(name, str(value))
        yield


@pytest.fixture
def recording(tmp_path):
    """A dataset that the test may change."""
    return Recording(tmp_path / "source")


@pytest.fixture
def run(capsys):
    """A command's status, output and errors."""
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture(scope="session")
def arm_recording(tmp_path_factory):
    return Recording(tmp_path_factory.mktemp("arm-source"), (9, 20, 3, 12, 30, 17))


@pytest.fixture(scope="session")
def arm(arm_recording, tmp_path_factory):
    """A store to read, of several shards. Episode 3 is held out."""
    place = tmp_path_factory.mktemp("stores") / "arm"
    return build(arm_recording, place, val_episodes=3, shard_mb=0.4, extra="force,success")


@pytest.fixture(scope="session")
def rover_recording(tmp_path_factory):
    return Recording(tmp_path_factory.mktemp("rover-source"), (7, 11, 5), version=2, cameras=("hand",), widths=(4, 4))


@pytest.fixture(scope="session")
def rover(rover_recording, tmp_path_factory):
    """Another robot, with one camera and other widths. Episode 2 is held out."""
    return build(rover_recording, tmp_path_factory.mktemp("stores") / "rover", val_episodes=2)


@pytest.fixture(scope="module")
def s3():
    """A client of a server with the empty bucket `robots`. A file that needs objects in it has its own."""
    with servers.moto("robots") as client:
        yield client


@pytest.fixture
def proxy(s3, monkeypatch, tmp_path):
    """In front of that server, for a machine that has fetched nothing yet."""
    with servers.Proxy(s3.meta.endpoint_url) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("ROBOSHARD_HOME", str(tmp_path / "mirror"))
        yield server
