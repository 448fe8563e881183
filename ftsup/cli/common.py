"""Arguments and output that several commands share."""

import sys
from typing import Annotated

import typer

RunArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[RUN]",
        help="A run directory, or a name under runs/. Default: the live run, else the newest.",
        show_default=False,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(data: object) -> None:
    import msgspec

    sys.stdout.buffer.write(msgspec.json.encode(data) + b"\n")
    sys.stdout.flush()


def say(text: str) -> None:
    """Print text that may hold a user's or a rank's words."""
    from ftsup.protocol.text import printable

    print(printable(text), flush=True)
