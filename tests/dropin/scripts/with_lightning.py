"""Lightning's Trainer. Its first start waits after step 5, to be killed."""

import json
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

last = Path("out/last.ckpt")
resuming = last.exists()
steps = []


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        steps.append(self.global_step)
        if self.global_step == 5 and not resuming:
            Path("saved-and-waiting").touch()
            time.sleep(600)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_steps=8,
    logger=False,
    callbacks=[ModelCheckpoint("out", every_n_train_steps=4, save_last=True)],
)
batches = torch.utils.data.DataLoader(torch.ones(256, 4), batch_size=4)
trainer.fit(Model(), batches, ckpt_path=last if resuming else None)
if trainer.is_global_zero:
    result = {"from": steps[0], "to": trainer.global_step, "ranks": trainer.world_size}
    Path("result.json").write_text(json.dumps(result))
