import pytest

from tests.days import Day, zarr_day


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """LeRobot v3.0; v2.1 with its cameras and dimensions backwards; and Zarr."""
    root = tmp_path_factory.mktemp("week")
    return [Day(root / "mon", 1).root, Day(root / "tue", 2, version=2, backwards=True).root, zarr_day(root / "wed", 3)]
