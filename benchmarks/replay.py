"""How the commands that read a log cope with a very long one.

    python benchmarks/replay.py [--steps 1000000] [--repeats 5]

It writes a synthetic log, then times the real commands from outside, the dashboard in a
pseudo-terminal of 200 by 60.
"""

import argparse
import fcntl
import math
import os
import pty
import random
import re
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ftsup.protocol import events as ev
from ftsup.protocol.foldcache import cache_path

FTSUP = [sys.executable, "-m", "ftsup"]
RANKS = 8
QUIET_S = 0.7
SHIFT_LEFT, LEFT, RIGHT = b"\x1b[1;2D", b"\x1b[D", b"\x1b[C"
SEEKS = [b"G", LEFT, SHIFT_LEFT, b"N", RIGHT, SHIFT_LEFT, b"n", b"g"]
TARGETS = {"ftsup --help": 0.3, "ftsup status, again": 0.3, "replay: first screen": 2}
TARGETS |= {"replay: median seek": 0.2, "replay: slowest seek": 0.2, "replay: peak memory": 500}


def long_run(steps: int) -> Iterator[ev.Event]:
    """Steps of 0.7 s, a checkpoint every 500, an evaluation every 1,000, and 50 crashes."""
    rng, t, generation = random.Random(0), 1.8e9, 0
    ranks = [ev.Placement(rank, "host", 100 + rank, rank) for rank in range(RANKS)]
    yield ev.SupervisorStarted(t, 1, "0", "long", "host", RANKS, "cuda", "gpt2", total_steps=steps)
    yield ev.GenerationStarted(t, 0, "off", ranks)
    yield ev.TrainingStarted(t := t + 30, 0, 0, "start")
    crashes = set(rng.sample(range(1, steps), min(50, steps - 1)))
    for step in range(steps):
        if step in crashes:
            generation += 1
            yield ev.IncidentOpened(t + 0.3, "crash", "signal", 2, step, "SIGKILL", t, "restart")
            yield ev.GenerationStarted(t + 0.3, generation, "hot", ranks)
            yield ev.TrainingStarted(t := t + 0.5, generation, step, "memory")
        dt = round(rng.gauss(0.7, 0.01), 6)
        loss = 2.5 + 8 / math.sqrt(1 + step / 50) + rng.gauss(0, 0.03)
        metrics = {"lr": 6e-4 * (1 - step / steps), "grad_norm": rng.uniform(0.2, 0.4)}
        yield ev.Step(t := round(t + dt, 6), step, dt, loss, 0.001, True, metrics)
        if step % 50 == 0:
            yield ev.RanksSampled(t, [dt] * RANKS, [12_000_000_000] * RANKS)
        if step % 500 == 499:
            yield ev.CheckpointCommitted(t, step + 1, 1_500_000_000, 2.0, "interval")
            yield ev.CheckpointRemoved(t, max(step + 1 - 1500, 0), "pruned")
        if step % 1000 == 999:
            yield ev.PhaseStarted(t, "eval", 0)
            yield ev.PhaseEnded(t := t + 10)
    yield ev.RunEnded(t, "finished", 0, "all steps done", steps)


def write_log(log: Path, steps: int) -> None:
    with log.open("wb") as file:
        file.writelines(msgspec.json.encode(event) + b"\n" for event in long_run(steps))


def time_command(*args: str) -> float:
    start = time.perf_counter()
    subprocess.run([*FTSUP, *args], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def read_screen(terminal: int, until: bytes = b"") -> float:
    """Read up to `until`, or else until the screen is still. Returns when the last byte came."""
    seen, last = b"", None
    while select.select([terminal], [], [], 120 if until or last is None else QUIET_S)[0]:
        seen, last = seen[-100:] + os.read(terminal, 1 << 16), time.perf_counter()
        if until and until in seen:
            return last
    if until or last is None:
        sys.exit("the dashboard drew nothing for two minutes")
    return last


def time_replay(run: Path) -> dict[str, float]:
    terminal, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 60, 200, 0, 0))
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "200", "LINES": "60"}
    command, start = [*FTSUP, "replay", "--paused", str(run)], time.perf_counter()
    app = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    try:
        first_s = read_screen(terminal, until=b"goodput") - start
        loaded_s = read_screen(terminal) - start
        seeks = []
        for key in SEEKS:
            pressed = time.perf_counter()
            os.write(terminal, key)
            seeks.append(read_screen(terminal) - pressed)
        peak_kb = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{app.pid}/status").read_text())[0]
    finally:
        os.close(terminal)
        app.wait()
    return {
        "replay: first screen": first_s,
        "replay: whole log indexed": loaded_s,
        "replay: median seek": statistics.median(seeks),
        "replay: slowest seek": max(seeks),
        "replay: peak memory": int(peak_kb) * 1024 / 1e6,
    }


def measure(run: Path) -> dict[str, float]:
    cache_path(run / "events.jsonl").unlink(missing_ok=True)
    return {
        "ftsup --help": time_command("--help"),
        "ftsup status, no cache": time_command("status", str(run)),
        "ftsup status, again": time_command("status", str(run)),
        "ftsup report": time_command("report", str(run)),
        **time_replay(run),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "events.jsonl")
        write_log(log, args.steps)
        print(f"{args.steps:,} steps, {log.stat().st_size / 1e6:.0f} MB, {args.repeats} repeats\n")
        for _ in range(args.repeats):
            for name, value in measure(log.parent).items():
                results[name].append(value)
    print("| Measure | Median | Range | Target |\n|---|---|---|---|")
    for name, values in results.items():
        unit, digits = ("MB", 0) if name.endswith("memory") else ("s", 2)
        median, target = statistics.median(values), ""
        if name in TARGETS:
            target = f"{TARGETS[name]} {unit}: {'met' if median <= TARGETS[name] else 'missed'}"
        spread = f"{min(values):.{digits}f} to {max(values):.{digits}f}"
        print(f"| {name} | {median:.{digits}f} {unit} | {spread} | {target} |")


if __name__ == "__main__":
    main()
