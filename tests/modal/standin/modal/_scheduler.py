"""Runs one call in one empty container after another, until it returns or its retries are gone."""

import importlib
import json
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

from . import exception
from ._storage import CONTAINER, Mount, kill_container, put

MOST_CONTAINERS = 40


def run_function(call):
    """In the container. The real client hears of preemption and cancellation in the same way."""

    def cancelled(*_):
        raise exception.InputCancellation

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, cancelled)
    spec = pickle.loads((call / "spec").read_bytes())
    try:
        module = importlib.import_module(spec["module"])
        assert module.__file__.startswith(str(call / "image")), "ftsup must come from the image"
        ending = "returned", getattr(module, spec["name"])(*spec["args"])
    except KeyboardInterrupt:
        ending = "preempted", None
    except BaseException as error:
        traceback.print_exc()
        ending = "raised", repr(error)
    put(call / "ending", pickle.dumps(ending))


def run_container(call, spec, number):
    home, image = call.parent.parent, call / "image"
    root, token = home / "root", f"{call.name}-{number}"
    shutil.rmtree(root, ignore_errors=True)
    (root / "tmp").mkdir(parents=True)
    if (image / "ftsup").exists():
        shutil.copytree(image / "ftsup", root / "ftsup")
    mounts = [Mount(store, f"{root}{at}") for at, store in spec["mounts"].items()]
    for mount in mounts:
        mount.attach()
    env = os.environ | spec["env"] | {CONTAINER: token, "STANDIN_NUMBER": str(number)}
    env |= {"FTSUP_MODAL_ROOT": str(root), "TMPDIR": str(root / "tmp")}
    env["FTSUP_CACHE_DIR"] = str(root / "tmp" / "cache")
    env["STANDIN_MOUNTS"] = json.dumps({mount.store.name: str(mount.folder) for mount in mounts})
    env["PYTHONPATH"] = f"{env['PYTHONPATH']}:{image / 'root'}"
    (call / "ending").unlink(missing_ok=True)
    command = [sys.executable, "-m", "modal._scheduler", call, "inside"]
    process, began, told = subprocess.Popen(command, env=env, cwd=root), time.monotonic(), False
    put(call / "container", json.dumps([number, process.pid, token]).encode())
    ending = "crashed", None
    while process.poll() is None:
        if time.monotonic() - began > spec["timeout"]:
            ending = "timed out", "the function timed out"
            kill_container(token)
        elif (call / "cancelled").exists() and (call / "cancelled").read_bytes():
            kill_container(token)
        elif (call / "cancelled").exists() and not told:
            told = True
            process.send_signal(signal.SIGUSR1)
        time.sleep(0.05)
    kill_container(token)
    if (call / "ending").exists():
        ending = pickle.loads((call / "ending").read_bytes())
    chance, debris = random.Random(f"{os.environ.get('STANDIN_SEED')}-{number}"), []
    for mount in mounts:
        # Even after a clean exit: ftsup must not count on the commit that Modal makes then.
        debris += mount.lose(chance)
    with (call / "containers.jsonl").open("a") as log:
        print(json.dumps({"ending": ending[0], "debris": debris}), file=log)
    return ending


def run_call(call):
    spec, failures = pickle.loads((call / "spec").read_bytes()), 0
    for number in range(1, MOST_CONTAINERS):
        while (call.parent.parent / "queued").exists() and not (call / "cancelled").exists():
            time.sleep(0.02)
        if (call / "cancelled").exists():
            return "raised", "the call was cancelled"
        ending = run_container(call, spec, number)
        failures += ending[0] in ("raised", "timed out")
        if ending[0] == "returned" or failures > spec["retries"]:
            return ending
    return "raised", "too many crashes"


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if sys.argv[2:]:
        run_function(folder)
    else:
        put(folder / "result", pickle.dumps(run_call(folder)))
