"""Train with Lightning: python examples/train_lightning.py REF OUTPUT STEPS

REF is a store, and OUTPUT is the checkpoints' folder. Running it again with more STEPS resumes at the next sample,
because Lightning saves the loader's state in its checkpoints.
"""

import sys
from pathlib import Path

import lightning
import torch
from policy import Policy

from roboshard import ShardLoader


class PolicyModule(lightning.LightningModule):
    def __init__(self, ref):
        super().__init__()
        self.ref = ref
        with ShardLoader(ref, batch_size=1, world_size=1) as example_loader:
            self.policy = Policy(example_batch=next(iter(example_loader)))

    def train_dataloader(self):
        # The loader is made here, after Lightning has set up the process group that tells it its rank. It divides the
        # data among the ranks by itself, so Lightning needs no sampler.
        return ShardLoader(self.ref, batch_size=16, augment=True)

    def training_step(self, batch, batch_idx):
        loss = self.policy(batch)
        if self.trainer.is_global_zero:
            print(f"step {self.global_step} loss {loss.item():.6f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    ref, output, steps = sys.argv[1:]
    lightning.seed_everything(0)
    checkpointer = lightning.pytorch.callbacks.ModelCheckpoint(output, save_last=True, every_n_train_steps=1)
    trainer = lightning.Trainer(max_steps=int(steps), callbacks=checkpointer, logger=False, enable_progress_bar=False)
    last_checkpoint = Path(output, "last.ckpt")
    trainer.fit(PolicyModule(ref), ckpt_path=last_checkpoint if last_checkpoint.exists() else None, weights_only=True)
