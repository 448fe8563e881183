"""What one fault costs under ftsup and under torchrun, on the same loop.

    python benchmarks/recovery.py [--fault crash|hang] [--repeats 5] [--json FILE]

The tiny GPT runs on 4 CPU ranks, and rank 2 faults after its forward pass, half-way between two of
torchrun's saves. Recovery runs from the fault until every rank has finished that step, by the
workload's own clock. The launchers take turns, so that a drifting machine affects them alike.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from rich.console import Console
from rich.table import Table

WORKLOAD = Path(__file__).with_name("workload.py")
RANKS, FAULT_STEP = 4, 70
STEPS_TIMED = 15
SIGNALS = {"crash": "SIGKILL", "hang": "SIGSTOP"}
FTSUP = ["-m", "ftsup", "run", "--device=cpu", "--hang-timeout=auto", "--run-dir=run"]
LAUNCHERS = {
    "ftsup, hot standby": [*FTSUP, "--standby=hot"],
    "ftsup, warm standby": [*FTSUP, "--standby=warm"],
    "torchrun": [
        *("-m", "torch.distributed.run", "--max-restarts=3", "--monitor-interval=0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
    ],
}
# With its store shared between attempts, torchrun does not recover at all on gloo.
ENVIRONMENT = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def measure(launcher, strategy, fault):
    with tempfile.TemporaryDirectory() as name:
        folder, kind = Path(name), launcher.partition(",")[0]
        command = [sys.executable, *LAUNCHERS[launcher], f"--nproc-per-node={RANKS}", WORKLOAD]
        command += [kind, folder, strategy, SIGNALS[fault], str(FAULT_STEP)]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | ENVIRONMENT, capture_output=True, text=True
        )
        if done.returncode != 0:
            sys.exit(f"{launcher} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
        fault_t = float((folder / "fault").read_text())
        before, after = defaultdict(list), defaultdict(list)
        for path in folder.glob("*.times"):
            for step, t in map(str.split, path.read_text().splitlines()):
                (before if float(t) < fault_t else after)[int(step)].append(float(t))
    ends = [max(before[step]) for step in range(FAULT_STEP - STEPS_TIMED - 1, FAULT_STEP)]
    step_s = statistics.median(b - a for a, b in itertools.pairwise(ends))
    recover_s = max(after[FAULT_STEP]) - fault_t
    redone = sum(step < FAULT_STEP and len(times) >= RANKS for step, times in after.items())
    return {"step_s": step_s, "recover_s": recover_s, "steps": recover_s / step_s, "redone": redone}


def show(results, fault):
    table = Table("strategy", "launcher", "step", f"{fault} to step done", "in steps", "redone")
    table.add_column("times faster")
    for (strategy, launcher), runs in results.items():
        middle = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        times = [run["recover_s"] for run in runs]
        peer_s = statistics.median(run["recover_s"] for run in results[strategy, "torchrun"])
        table.add_row(
            strategy,
            launcher,
            f"{middle['step_s']:.3f} s",
            f"{middle['recover_s']:.2f} s ({min(times):.2f} to {max(times):.2f})",
            f"{middle['steps']:.1f}",
            f"{middle['redone']:g} (at most {max(run['redone'] for run in runs)})",
            f"{peer_s / middle['recover_s']:.0f}",
        )
    Console(width=120).print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", choices=SIGNALS, default="crash")
    parser.add_argument("--strategy", choices=["ddp", "fsdp2"], action="append")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write every measurement here")
    options = parser.parse_args()
    results = defaultdict(list)
    strategies = options.strategy or ["ddp", "fsdp2"]
    for strategy, _, launcher in itertools.product(strategies, range(options.repeats), LAUNCHERS):
        results[strategy, launcher].append(run := measure(launcher, strategy, options.fault))
        print(f"{strategy}, {launcher}: {run['recover_s']:.2f} s", file=sys.stderr, flush=True)
    show(results, options.fault)
    if options.json:
        rows = [
            {"strategy": s, "launcher": name, "runs": runs} for (s, name), runs in results.items()
        ]
        options.json.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
