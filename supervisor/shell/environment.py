"""The environment in which ranks run: torchrun's, kept to the loopback interface."""

import os
import sys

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
    }
    if config.nproc_per_node > 1:
        defaults["OMP_NUM_THREADS"] = "1"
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
    return {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "ROLE_WORLD_SIZE": size,
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RESTART_COUNT": str(restart_count),
        "TORCHELASTIC_MAX_RESTARTS": str(config.max_restarts or config.max_retries),
        "TORCHELASTIC_RUN_ID": run_name,
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def rank_environment(rank: int) -> dict[str, str]:
    return dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))


def device_environment(gpus: list[Gpu], devices: tuple[int, ...]) -> dict[str, str]:
    """Scripts take GPU number LOCAL_RANK, so after an eviction the GPUs are renumbered."""
    if not gpus or devices == tuple(range(len(devices))):
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus[device].selector for device in devices)}
