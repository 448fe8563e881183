"""Small training scripts that several tests run."""

from textwrap import dedent, indent

# A tracked data-parallel script. `{before}`, `{inside}` and `{after}` take a test's own lines.
_TRACKED = """
import os, signal, subprocess, sys, time
import torch, ftsup
import torch.distributed as dist

job = ftsup.init()
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
torch.manual_seed(0)
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
job.track(model=model, optimizer=optimizer)
{before}
for step in job.steps({steps}):
    loss = model(torch.randn(4, 64)).square().mean()
{inside}
    optimizer.zero_grad()
    loss.backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    job.log(loss=loss)
    time.sleep({pause_s})
{after}
"""


def tracked(steps=10**9, before="", inside="", after="", pause_s=0.01):
    lines = {"before": dedent(before), "inside": indent(dedent(inside), "    ")}
    return _TRACKED.format(steps=steps, after=dedent(after), pause_s=pause_s, **lines)
