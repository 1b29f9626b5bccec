# The recipe of jobs/shard_droid.py. The keys are the flags of `roboshard build`.

# A small dataset in DROID's layout. Point these at a copy of lerobot/droid_1.0.1 and at storage that all nodes share.
source: ../shared/data/lerobot/droid-layout-v30
store: stores/droid

preset: droid
image_size: 224
codec: raw # all of DROID is about 12 TB like this; --dry-run gives the size for each codec
chunk: 16
val_ratio: 0.05
