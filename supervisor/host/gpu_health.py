"""Whether the job's GPUs are still fit to use, as NVML sees them."""

from ftsup.supervisor.core.inputs import DevicesChecked
from ftsup.supervisor.host.gpus import Gpu


class GpuHealth:
    def __init__(self, gpus: list[Gpu]) -> None:
        self._gpus = gpus

    def check(self) -> DevicesChecked:
        """Called at the start and after each fault, from a thread: NVML can block."""
        import pynvml

        pynvml.nvmlInit()
        broken, busy = {}, set()
        for gpu in self._gpus:
            try:
                handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
                if pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
                    busy.add(gpu.index)
            except pynvml.NVMLError as error:
                if error.value == pynvml.NVML_ERROR_GPU_IS_LOST or not gpu.uuid:
                    broken[gpu.index] = "it has fallen off the bus"
        return DevicesChecked(broken, frozenset(busy))
