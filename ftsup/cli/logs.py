"""`ftsup logs`."""

from typing import Annotated

import typer

from ftsup.cli.common import JsonOption, RunArgument


def logs(
    run: RunArgument = None,
    rank: Annotated[int | None, typer.Option(metavar="R", help="Only this rank.")] = None,
    host: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only the ranks that ran on this host.")
    ] = None,
    generation: Annotated[
        int | None,
        typer.Option("--gen", metavar="G", help="Only this generation. Default: all that ran."),
    ] = None,
    lines: Annotated[
        int | None, typer.Option("--lines", "-n", min=0, help="Only the last N of each rank.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on, across restarts, until the run ends.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Print the ranks' output."""
    from ftsup.cli.rank_output import print_output
    from ftsup.protocol.rundir import find_run

    print_output(find_run(run), rank, host, generation, lines, follow, as_json)
