"""The environment in which ranks run: torchrun's, kept to the loopback interface."""

import os
import sys
from pathlib import Path
from string import Template

from ftsup.protocol.config import RunConfig
from ftsup.protocol.launch import LAUNCH_VARIABLE
from ftsup.supervisor.host.gpus import Gpu

LOOPBACK = "127.0.0.1"


def job_environment(config: RunConfig) -> dict[str, str]:
    """What all of a job's processes share. The user's own settings win."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        # Left alone, these look up the host's name, which may not resolve, and listen on it.
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    }
    if config.nproc_per_node > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    if config.builtin:
        # On a busy machine, threads that spin for each other make a step many times slower.
        defaults["OMP_WAIT_POLICY"] = "PASSIVE"
    if config.device == "cuda":
        # So that CUDA numbers the devices as NVML does.
        defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    environment = defaults | dict(os.environ)
    environment.pop(LAUNCH_VARIABLE, None)
    return environment


def generation_environment(
    config: RunConfig, run_name: str, world_size: int, port: int, restart_count: int
) -> dict[str, str]:
    size = str(world_size)
    restarts = config.max_retries if config.max_restarts is None else config.max_restarts
    return {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "ROLE_WORLD_SIZE": size,
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": config.torchrun.role,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RESTART_COUNT": str(restart_count),
        "TORCHELASTIC_MAX_RESTARTS": str(restarts),
        "TORCHELASTIC_RUN_ID": config.torchrun.rdzv_id or run_name,
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def rank_environment(rank: int, error_file: Path, only_gpu: Gpu | None = None) -> dict[str, str]:
    """With `only_gpu` the rank sees no other, as under `--virtual-local-rank`."""
    environment = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
    environment["TORCHELASTIC_ERROR_FILE"] = str(error_file)
    if only_gpu is not None:
        environment |= {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": only_gpu.selector}
    return environment


def rank_arguments(args: tuple[str, ...], rank: int) -> list[str]:
    return [Template(each).safe_substitute(local_rank=rank) for each in args]


def device_environment(gpus: list[Gpu], devices: tuple[int, ...]) -> dict[str, str]:
    """Scripts take GPU number LOCAL_RANK, so after an eviction the GPUs are renumbered."""
    if not gpus or devices == tuple(range(len(devices))):
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus[device].selector for device in devices)}
