"""Fine-tunes a Hugging Face language model under FSDP2, with one-step recovery.

    pip install transformers
    ftsup run --nproc-per-node 2 --fault crash:1@10 examples/hf_fsdp2.py

It trains distilbert/distilgpt2 on a text file. `--small` needs no download: it trains a two-layer
model with random weights on the file's bytes.
"""

import argparse
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import ftsup

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--small", action="store_true")
parser.add_argument("--text", type=Path, default=Path(argparse.__file__))
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch", type=int, default=2, help="sequences for each rank")
parser.add_argument("--length", type=int, default=64)
args = parser.parse_args()

job = ftsup.init()
torch.manual_seed(0)
if args.small:
    config = GPT2Config(
        vocab_size=256, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = AutoModelForCausalLM.from_config(config)
    tokens = torch.tensor(list(args.text.read_bytes()))
else:
    model = AutoModelForCausalLM.from_pretrained(args.model)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer.encode(args.text.read_text(), verbose=False))

mesh = init_device_mesh(job.device.type, (job.world_size,))
for block in [each for each in model.modules() if type(each).__name__ in model._no_split_modules]:
    fully_shard(block, mesh=mesh)
fully_shard(model, mesh=mesh).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3 if args.small else 5e-5)
torch.manual_seed(1 + job.rank)

job.track(model=model, optimizer=optimizer)
job.describe(tokens_per_step=job.world_size * args.batch * args.length)

for step in job.steps(args.steps):
    # The batch is a function of the step, so there is no data position to save.
    order = torch.Generator().manual_seed(step)
    starts = torch.randint(len(tokens) - args.length, (job.world_size, args.batch), generator=order)
    batch = tokens[starts[job.rank, :, None] + torch.arange(args.length)].to(job.device)
    loss = model(input_ids=batch, labels=batch, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    job.log(loss=loss)
    if job.rank == 0:
        print(f"step {step + 1}: loss {loss.item()}")
