"""The GPUs that a job may use, found through NVML so that no CUDA context is ever made."""

import glob
import os
from dataclasses import dataclass

from ftsup.protocol.errors import UsageError


@dataclass(frozen=True)
class Gpu:
    index: int
    """Among the visible ones, as a rank counts."""
    selector: str
    """What stands for it in CUDA_VISIBLE_DEVICES."""
    name: str
    memory_bytes: int
    uuid: str


def has_nvidia_device() -> bool:
    """Whether there is any sign of one, working or not."""
    return bool(glob.glob("/dev/nvidia[0-9]*") or glob.glob("/proc/driver/nvidia/gpus/*"))


def visible_gpus() -> list[Gpu] | None:
    """None on a machine with no NVIDIA device at all. A broken driver is an error."""
    import pynvml

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if not has_nvidia_device():
            return None
        raise UsageError(
            f"this machine has an NVIDIA device, but its driver does not answer ({error}); "
            "mend it until nvidia-smi works, or pass --device cpu"
        ) from None
    if count == 0 and not has_nvidia_device():
        return None
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    selectors = [str(i) for i in range(count)] if given is None else given.split(",")
    gpus: list[Gpu] = []
    for selector in map(str.strip, selectors):
        described = _describe(selector, count)
        if described is None:
            # CUDA, too, ignores all that follows an entry that names no device.
            break
        gpus.append(Gpu(len(gpus), selector, *described))
    return gpus


def _describe(selector: str, count: int) -> tuple[str, int, str] | None:
    import pynvml

    try:
        if selector.isdecimal() and int(selector) < count:
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(selector))
        elif selector.startswith("MIG-"):
            handle = pynvml.nvmlDeviceGetHandleByUUID(selector)
        elif selector.startswith("GPU-"):
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(count))
            matches = [h for h in handles if pynvml.nvmlDeviceGetUUID(h).startswith(selector)]
            if len(matches) != 1:
                return None
            handle = matches[0]
        else:
            return None
        name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
    except pynvml.NVMLError:
        # It keeps its place, so that the health check can name it and a spare can step in.
        return "unknown GPU", 0, ""
    try:
        return name, int(pynvml.nvmlDeviceGetMemoryInfo(handle).total), uuid
    except pynvml.NVMLError:
        return name, 0, uuid
