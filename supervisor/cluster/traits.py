"""What every host of a job must agree on."""

from ftsup.protocol.version import __version__
from ftsup.supervisor.startup import Startup


def traits_of(startup: Startup) -> dict[str, str]:
    config = startup.config
    assert config.cluster is not None
    return {
        "the version of ftsup": __version__,
        "--nproc-per-node": str(config.nproc_per_node),
        "--device": config.device,
        "--nnodes": f"{config.cluster.min_hosts}:{config.cluster.max_hosts}",
        "the job": "the built-in trainer" if config.builtin else "a script",
        **startup.identity,
    }


def disagreement(ours: dict[str, str], theirs: dict[str, str]) -> str | None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            return (
                f"{name} is {theirs.get(name, 'unset')} here, and {value} on the coordinating "
                "host; start every host alike"
            )
    return None
