"""Runs the real `ftsup` command on real ranks, and waits on what its log says."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil
import tomli_w

FTSUP = [sys.executable, "-m", "ftsup"]
PATIENCE_S = 180
MARK = "FTSUP_TEST_MARK"

# A GPT so small that a run costs little more than its imports.
SMALL = {"n_layer": 2, "n_head": 2, "n_embd": 32, "block_size": 16, "batch_size": 8, "dropout": 0.1}
SMALL |= {"model": "tiny", "eval_every": 0}


def wait_until(condition, what="a condition", timeout_s=PATIENCE_S):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def faults_in(report):
    """Its incidents, less the warnings of stragglers, which a busy machine makes for real."""
    return [each for each in report["incidents"] if each["action"] != "warn"]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def signal_all(processes, number):
    """Some may have ended meanwhile, as when the supervisor has already reacted to the first."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Run:
    """One run directory, in a working directory of its own."""

    def __init__(self, folder, name="run", env=None):
        self.cwd = Path(folder)
        self.cwd.mkdir(parents=True, exist_ok=True)
        self.dir = self.cwd / name
        self._mark = f"{os.getpid()}-{time.time_ns()}"
        self.env = {**os.environ, MARK: self._mark, "CUDA_VISIBLE_DEVICES": "", **(env or {})}
        self.command = FTSUP

    def script(self, source, name="train.py"):
        (self.cwd / name).write_text(textwrap.dedent(source))
        return name

    def config(self, **settings):
        """Options that point at a config file with these settings."""
        path = self.cwd / f"{self.dir.name[:20]}.toml"
        path.write_text(tomli_w.dumps(settings))
        return ["--config", path]

    def small(self, ranks, steps, *, train=None, **settings):
        """Options for the built-in trainer on CPU, with a very small model."""
        train = SMALL | {"steps": steps} | (train or {})
        return self.config(nproc_per_node=ranks, device="cpu", train=train, **settings)

    def ftsup(self, *args, code=0):
        """Runs a command to its end. `code=None` accepts any exit code."""
        done = subprocess.run(
            [*self.command, *map(str, args)],
            cwd=self.cwd,
            env=self.env,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PATIENCE_S,
            stdin=subprocess.DEVNULL,
        )
        done.output = done.stdout + done.stderr
        assert code in (None, done.returncode), (
            f"exit {done.returncode}\n{done.output}{self.logs()}"
        )
        return done

    def run(self, *args, code=0):
        return self.ftsup("run", "--run-dir", self.dir, *args, code=code)

    def start(self, *args, code=0):
        return self.ftsup("start", "--run-dir", self.dir, *args, code=code)

    def popen(self, *args, **options):
        """`ftsup run`, without waiting for it."""
        options = {"stdout": subprocess.DEVNULL, "stdin": subprocess.DEVNULL} | options
        command = [*FTSUP, "run", "--run-dir", *map(str, (self.dir, *args))]
        return subprocess.Popen(command, cwd=self.cwd, env=self.env, **options)

    def json(self, *command):
        return json.loads(self.ftsup(*command, self.dir, "--json").stdout)

    def report(self):
        return self.json("report")

    def status(self):
        return self.json("status")

    def events(self, kind=None):
        """The log's whole lines, as dicts."""
        found = []
        with suppress(FileNotFoundError):
            for line in (self.dir / "events.jsonl").read_bytes().split(b"\n")[:-1]:
                with suppress(ValueError):
                    found.append(json.loads(line))
        return [event for event in found if kind in (None, event["e"])]

    def wait_for(self, kind, count=1, **fields):
        """Returns the `count`th event of this kind that has these fields."""

        def found():
            events = self.events()
            matches = [e for e in events if e["e"] == kind and fields.items() <= e.items()]
            if len(matches) >= count:
                return matches[count - 1]
            over = events and events[-1]["e"] == "run_ended" and not self.processes()
            assert not over, f"the run ended first: {events[-1]}{self.logs()}"
            return None

        return wait_until(found, f"{kind} {fields} in {self.dir}")

    def wait_for_steps(self, more=1):
        return self.wait_for("step", len(self.events("step")) + more)

    def notices(self):
        return "\n".join(event["text"] for event in self.events("notice"))

    def rank_pids(self):
        return [pid for _, _, pid, _ in self.events("generation_started")[-1]["ranks"]]

    def supervisor_pid(self):
        return json.loads((self.dir / "supervisor.json").read_text())["pid"]

    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in self.dir.glob("checkpoints/step-*"))

    def logs(self):
        paths = sorted(self.dir.glob("logs/**/*.log"))
        texts = {path: path.read_text(errors="replace")[-1500:] for path in paths}
        return "".join(f"\n--- {path}\n{text}" for path, text in list(texts.items())[-12:] if text)

    def processes(self):
        """All that is alive of what this object has started."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARK) == self._mark and is_alive(process.pid):
                    found.append(process)
        return found

    def close(self):
        signal_all(self.processes(), signal.SIGKILL)
