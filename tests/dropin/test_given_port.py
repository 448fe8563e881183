"""Scripts that name torchrun's --master-port themselves run and recover."""

import socket
import sys

import pytest

from tests.dropin.helpers import incidents

SCRIPT = """
    import os, sys, time
    import torch, torch.distributed as dist

    how, port = sys.argv[1:]
    if how == "variable":
        os.environ["MASTER_PORT"] = port
        dist.init_process_group("gloo")
    else:
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", f"tcp://localhost:{port}", rank=rank, world_size=2)
    import ftsup

    job = ftsup.init()
    model = torch.nn.Linear(2, 2)
    job.track(model=model)
    for step in job.steps(10**9):
        dist.all_reduce(total := torch.ones(1))
        assert total == 2
        time.sleep(0.02)
"""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("how", "standby"),
    [("tcp", "hot"), slow("tcp", "warm"), slow("variable", "warm"), slow("tcp", "wrapper")],
)
def test_a_given_port(run, how, standby):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--no-python", sys.executable] if standby == "wrapper" else ["--standby", standby]
    run.start("--nproc-per-node", 2, "--master-port", port, *launch, run.script(SCRIPT), how, port)
    if standby != "wrapper":
        run.wait_for("standby_changed", state="ready")
    run.ftsup("inject", "crash", "--no-wait", run.dir)
    run.wait_for("training_started", 2)
    run.wait_for_steps(2)
    assert incidents(run.report(), "kind", "restored_from") == [("crash", "memory")]
    assert run.events("generation_started")[1]["standby"] == standby.replace("wrapper", "off")


@pytest.mark.parametrize("taken", [False, True])
def test_another_program_finds_each_store_on_the_given_port(run, taken):
    other = socket.create_server(("127.0.0.1", 0))
    port = other.getsockname()[1]
    if not taken:
        other.close()
    program = "echo $MASTER_PORT >> ports; [ $TORCHELASTIC_RESTART_COUNT = 1 ] || exit 1"
    with other:
        said = run.run("--master-port", port, "--no-python", "sh", "-c", program).stderr
    ports = (run.cwd / "ports").read_text().split()
    assert ports.count(str(port)) == (0 if taken else 2) and len(ports) == 2
    assert ("cannot be used" in said) == taken and "no effect" not in said
