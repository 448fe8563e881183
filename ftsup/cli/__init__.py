"""The `ftsup` command. Each module here holds a few commands and imports its work lazily."""

import os
import sys

from ftsup.protocol.errors import EXIT_FAILED, FtsupError


def main() -> None:
    from ftsup.cli.app import app

    try:
        app(prog_name="ftsup")
    except FtsupError as error:
        from ftsup.protocol.text import printable

        print(f"ftsup: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
    except BrokenPipeError:
        # The reader has gone, as in `ftsup logs | head`. Keep the flush at exit quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(EXIT_FAILED)
