# A training configuration. docs/reference/training-config.md lists the keys.
#   1. `make demo` records the dataset that it names.
#   2. `roboshard build --config examples/training.yaml` builds that into a store.
#   3. `roboshard.build_dataloader("examples/training.yaml")` returns the training and validation loaders.
seed: 42
training:
  batch_size: 32
model:
  use_processor: true
data:
  datasets:
    - name: tabletop
      dir: roboshard-demo/lerobot
      weight: 1.0
      camera_keys: [observation.images.top, observation.images.wrist]
  val_ratio: 0.1
  action_chunk_size: 16
  image_size: 64
