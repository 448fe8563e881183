"""Xids, the numbered errors of NVIDIA's driver, sorted by the action that NVIDIA recommends."""

CONTAINED_ECC = 94

# After these the GPU needs a reset, or its host a restart.
_FATAL = {
    46: "it stopped processing",
    48: "a double-bit ECC error",
    62: "an internal controller halted",
    64: "bad memory could not be remapped",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    95: "a memory error that was not contained",
    109: "a context switch timed out",
    110: "a security fault",
    119: "its firmware does not answer",
    120: "a firmware error",
    136: "a link failed to train",
    140: "an ECC error that the driver could not handle",
    143: "it failed to initialise",
    151: "a key rotation failed",
    155: "an NVLink error",
    156: "an NVLink error",
    158: "a fatal timeout",
}
_HARMLESS = {
    13: "a kernel faulted, usually through a bug in the program",
    31: "an illegal memory access, usually through a bug in the program",
    43: "a program's work was stopped after its fault",
    45: "a program's work was cleaned up",
    63: "bad memory was marked for remapping",
    92: "many corrected ECC errors",
    CONTAINED_ECC: "a memory error that was contained to one program",
    154: "the driver recommends a recovery action",
}


def is_fatal(xid: int) -> bool:
    """One that is not listed is not: a guess must not take a working GPU from a job."""
    return xid in _FATAL


def describe(xid: int) -> str:
    return f"Xid {xid}, {_FATAL.get(xid) or _HARMLESS.get(xid, 'which ftsup does not know')}"
