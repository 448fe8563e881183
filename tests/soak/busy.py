"""The built-in trainer while other programs take every core in bursts. Nothing may restart.

python -m tests.soak.busy [--minutes 30] [--seed 0]
"""

import argparse
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

from tests.harness import Run

SPIN = """
import sys, time
end = time.monotonic() + float(sys.argv[1])
while time.monotonic() < end: pass
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, cores = random.Random(options.seed), os.cpu_count()
    run = Run(tempfile.mkdtemp(prefix="busy-"))
    print(f"if it fails, the run stays in {run.dir}", flush=True)
    try:
        run.start("--nproc-per-node", 4, "--device", "cpu", "--steps", 10**6)
        end, bursts = time.monotonic() + 60 * options.minutes, 0
        while time.monotonic() < end:
            # Long enough for the learned limit to forget the last burst.
            time.sleep(rng.uniform(2, 30))
            command = [sys.executable, "-S", "-c", SPIN, str(rng.uniform(0.5, 8))]
            # Sessions of their own, or a scheduler that shares by session would blunt them.
            spinners = [
                subprocess.Popen(command, start_new_session=True)
                for _ in range(rng.randint(cores, 8 * cores))
            ]
            for spinner in spinners:
                spinner.wait()
            bursts += 1
        run.ftsup("stop", run.dir)
    finally:
        run.close()
    report, times = run.report(), [event["dt"] for event in run.events("step")]
    print(
        f"{report['wall_s'] / 60:.1f} min, {bursts} bursts, {report['step']} steps of "
        f"{min(times):.2f} to {max(times):.2f} s (median {statistics.median(times):.2f}), "
        f"{report['restarts']} restarts, {len(report['incidents'])} incidents"
    )
    assert report["state"] == "stopped" and report["restarts"] == 0, report["incidents"]
    shutil.rmtree(run.cwd)


if __name__ == "__main__":
    main()
