"""Train with Accelerate: accelerate launch examples/train_accelerate.py REF OUTPUT STEPS

REF is a store, and OUTPUT is the checkpoint's folder. Running it again with more STEPS resumes at the next sample, with
any number of processes.
"""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from policy import Policy

from roboshard import ShardLoader

ref = sys.argv[1]
output = Path(sys.argv[2])
steps = int(sys.argv[3])

accelerator = Accelerator()
torch.manual_seed(0)
with ShardLoader(ref, batch_size=1, world_size=1) as example_loader:
    policy = Policy(example_batch=next(iter(example_loader)))
optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3)
policy, optimizer = accelerator.prepare(policy, optimizer)
# The loader is not passed to `prepare`, because it already divides the data among the ranks and puts it on the device.
loader = ShardLoader(ref, batch_size=16, augment=True, device=accelerator.device)

step = 0
progress_file = output / "progress.json"
if progress_file.exists():
    accelerator.load_state(output)
    saved = json.loads(progress_file.read_text())
    step = saved["step"]
    loader.load_state_dict(saved["loader"])

while step < steps:
    for batch in loader:
        loss = policy(batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"step {step} loss {loss.item():.6f}")
        step += 1
        if step == steps:
            break

accelerator.save_state(output)
if accelerator.is_main_process:
    progress_file.write_text(json.dumps({"step": step, "loader": loader.state_dict(), "data": loader.refs}))
accelerator.end_training()
