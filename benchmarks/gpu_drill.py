"""GPT-2 124M on real GPUs: what snapshots, a crash and a hang cost.

    python benchmarks/gpu_drill.py [--gpus 1] [--faults 3]

One run has no snapshots and no faults. Then one for each standby depth suffers crashes and hangs
in turn. The figures are those of `ftsup report`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

FTSUP = [sys.executable, "-m", "ftsup"]
SEQUENCES_PER_GPU = 64
# Long enough for the next standby to be ready.
STEPS_BETWEEN_FAULTS = 70


def train(folder, name, gpus, steps, settings):
    config, run = folder / f"{name}.toml", folder / name
    train_table = f'model = "gpt2"\nbatch_size = {SEQUENCES_PER_GPU * gpus}\neval_every = 0'
    config.write_text(f"{settings}\n[train]\n{train_table}\nsteps = {steps}\n")
    command = [*FTSUP, "run", f"--gpus={gpus}", "--device=cuda", f"--config={config}"]
    subprocess.run([*command, f"--run-dir={run}"], check=True, stdout=sys.stderr)
    return json.loads(subprocess.check_output([*FTSUP, "report", run, "--json"]))


def show(name, report):
    mfu = "" if report["mfu"] is None else f", MFU {report['mfu']:.1%}"
    print(f"{name} on {report['device_name']}: step {report['step_time_s'] * 1000:.1f} ms{mfu}")
    for kind in ("crash", "hang"):
        incidents = [each for each in report["incidents"] if each["kind"] == kind]
        if not incidents:
            continue
        times = [each["recover_s"] for each in incidents]
        phases = ", ".join(
            f"{phase} {statistics.median(each['phases_s'][phase] for each in incidents):.2f}"
            for phase in incidents[0]["phases_s"]
        )
        print(
            f"  {kind}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f}); "
            f"{phases}; steps redone {[each['steps_redone'] for each in incidents]}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--faults", type=int, default=3, help="of each kind, for each depth")
    options = parser.parse_args()
    kinds = ["crash", "hang"] * options.faults
    faults = [f"{kind}:0@{STEPS_BETWEEN_FAULTS * (at + 1)}" for at, kind in enumerate(kinds)]
    steps = STEPS_BETWEEN_FAULTS * len(faults) + 10
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        unprotected = 'snapshots = "off"\nstandby = "off"'
        show("no snapshots", train(folder, "plain", options.gpus, 100, unprotected))
        for depth in ("warm", "hot"):
            settings = f'standby = "{depth}"\nfaults = {json.dumps(faults)}'
            show(f"{depth} standby", train(folder, depth, options.gpus, steps, settings))


if __name__ == "__main__":
    main()
