"""A stand-in for openpi, which pip cannot install. Its scripts call the data loader as openpi's own do."""

ALOHA = {"images": {"cam_high": "observation.images.wrist"}, "state": "observation.state", "actions": "action"}

LOADER = """
def create_torch_dataset(data_config, action_horizon, model_config):
    raise AssertionError("this would look on the hub")

def create_rlds_dataset(data_config, action_horizon, batch_size, *, shuffle=False):
    raise AssertionError("this would read with TensorFlow")

def create_data_loader(data_config):
    return create_torch_dataset(data_config, 3, None)
"""
SCRIPT = f"""
import json, multiprocessing, sys
from types import SimpleNamespace
import openpi.training.data_loader as data_loader

class Summary:  # like a transform of the script's own, which a spawned worker must find
    def __call__(self, dataset):
        item = dataset[1]
        return [len(dataset), item["action"][:, 0].tolist(), bool(item["observation.images.wrist"].any())]

if __name__ == "__main__":
    repack = SimpleNamespace(inputs=[SimpleNamespace(structure={ALOHA})])
    config = SimpleNamespace(action_sequence_keys=["action"], prompt_from_task=False, repack_transforms=repack)
    if "rlds" in sys.argv:
        data_loader.create_rlds_dataset(config, 3, 8, shuffle=True)
    if "idle" not in sys.argv:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(json.dumps([sys.argv[1:], *pool.apply(Summary(), [data_loader.create_data_loader(config)])]))
"""


def write(packages, scripts):
    """Put the package `openpi` into the first folder, and its two scripts into the second."""
    (packages / "openpi/training").mkdir(parents=True)
    (packages / "openpi/training/data_loader.py").write_text(LOADER)
    scripts.mkdir(exist_ok=True)
    for name in ("train.py", "compute_norm_stats.py"):
        (scripts / name).write_text(SCRIPT)
