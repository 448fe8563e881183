"""Record runs/examples/ from real runs of the tiny model on 4 CPU ranks.

    python scripts/record_examples.py [NAME ...]

lost-container runs `ftsup modal` against the tests' local stand-in for the service.
Only the host's name and the paths of this machine are changed in what the runs wrote.
"""

import argparse
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from ftsup.protocol.eventlog import fold_log
from ftsup.protocol.rundir import RunDir
from tests.modal.cloud import Cloud

ROOT = Path(__file__).resolve().parent.parent
COMMON = "--nproc-per-node 4 --device cpu --model tiny --steps 80 --ckpt-every 25"
# For each example, its options and the kinds of incident that it must show.
EXAMPLES = {
    "clean": ("", set()),
    "crash": ("--fault crash:2@40", {"crash"}),
    "hang": ("--fault hang:2@40", {"hang"}),
    "nan": ("--fault nan:1@40", {"nan"}),
    "straggler": ("--fault slow:1@30", {"straggler"}),
    "mixed": (
        "--steps 120 --fault crash:1@40 --fault nan:3@70 --fault hang:2@105",
        {"crash", "nan", "hang"},
    ),
    # A slot that is at fault three times in a row is taken out of use.
    "shrink": ("--min-ranks 3 --fault crash:3@20 --fault crash:3@30 --fault crash:3@40", {"crash"}),
    "lost-container": ("--steps 160 --fault container:0@90", {"lost_host"}),
}


def anonymous(text: str, folder: str) -> str:
    places = {folder, str(ROOT), *(sysconfig.get_path(name) for name in ("purelib", "stdlib"))}
    for place in sorted(places, key=len, reverse=True):
        text = text.replace(f"{place}/", "")
    text = text.replace(f'"{socket.gethostname()}"', '"host"')
    if left := re.search(r"/(home|root|Users|tmp|work)/\S*", text):
        sys.exit(f"the recording still holds a path: {left[0]}")
    return text


def train_here(folder: str, name: str, options: list[str]) -> RunDir:
    command = [sys.executable, "-m", "ftsup", "run", *options, "--run-dir", name]
    subprocess.run(command, cwd=folder, check=True)
    return RunDir(Path(folder, name))


def train_on_the_stand_in(folder: str, options: list[str]) -> RunDir:
    # The dashboard and the report show the run's name, so the label travels with the log.
    cloud = Cloud(folder, "local-stand-in")
    try:
        cloud.launch(*options, "--no-wait")
        cloud.wait_for_the_end()
        cloud.modal("pull")
    finally:
        cloud.close()
    return RunDir(cloud.dir)


def record(name: str) -> None:
    options, kinds = EXAMPLES[name]
    with tempfile.TemporaryDirectory() as folder:
        words = f"{COMMON} {options}".split()
        on_modal = name == "lost-container"
        run = train_on_the_stand_in(folder, words) if on_modal else train_here(folder, name, words)
        found = {incident.opened.kind for incident in fold_log(run.events).incidents}
        if found != kinds:
            sys.exit(f"{name} had the incidents {found}, not {kinds}; try on a quieter machine")
        files = [run.events, *run.logs.glob("gen-*/*.log"), *run.logs.glob("gen-*/*.stack")]
        texts = {file.relative_to(run.path): anonymous(file.read_text(), folder) for file in files}
    target = ROOT / "runs" / "examples" / name
    shutil.rmtree(target, ignore_errors=True)
    for path, text in texts.items():
        if text:
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            (target / path).write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(EXAMPLES))
    names = parser.parse_args().names or list(EXAMPLES)
    if unknown := set(names) - set(EXAMPLES):
        parser.error(f"no such example: {', '.join(sorted(unknown))}")
    for name in names:
        record(name)


if __name__ == "__main__":
    main()
