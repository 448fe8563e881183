"""Hugging Face's Trainer. Its first start waits after step 5, to be killed."""

import json
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

resuming = Path("out/checkpoint-4").exists()
steps = []


class Waits(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        steps.append(state.global_step)
        if state.global_step == 5 and not resuming:
            Path("saved-and-waiting").touch()
            time.sleep(600)


config = GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
rows = [{"input_ids": row, "labels": row} for row in torch.arange(4096).view(-1, 16) % 61]
args = TrainingArguments(
    "out", max_steps=8, save_steps=4, use_cpu=True, ddp_backend="gloo", report_to=[]
)
trainer = Trainer(GPT2LMHeadModel(config), args, train_dataset=rows, callbacks=[Waits()])
trainer.train(resume_from_checkpoint=resuming)
if trainer.is_world_process_zero():
    result = {"from": steps[0], "to": trainer.state.global_step, "ranks": args.world_size}
    Path("result.json").write_text(json.dumps(result))
