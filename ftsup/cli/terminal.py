"""Shows a script's output as torchrun would, reading it from the ranks' files."""

import os
import re
import select
import time
from dataclasses import dataclass

from ftsup.protocol.config import STDERR, STDOUT, RunConfig
from ftsup.protocol.output import (
    GrowingFile,
    line_prefix,
    splits_streams,
    stream_file,
    traceback_file,
)
from ftsup.protocol.rundir import RunDir

# So that one rank's flood holds up neither the other ranks' lines nor ftsup's own.
_BYTES_PER_TURN = 2 << 20
# Colours, and what progress bars redraw themselves with, get through. No other control does.
_CONTROLS = re.compile(
    rb"\x1b(?!\[(?:[0-9;]*[mABK]|\?25[hl]))|[\x00-\x07\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f]|\xc2[\x80-\x9f]"
)
_WRITE_BYTES = 1 << 14


@dataclass
class _Source:
    file: GrowingFile
    fd: int
    prefix: bytes = b""
    in_line: bool = False


class RankEcho:
    def __init__(self, run: RunDir, config: RunConfig) -> None:
        self._run, self._config = run, config
        self._split = splits_streams(config)
        self._sources: list[_Source] = []
        self._ranks: list[int] = []
        self._gone: set[int] = set()
        self._line_is_open = False
        self.wrote_at = time.monotonic()

    def shows_errors_of(self, rank: int) -> bool:
        local = self._config.local_rank(rank)
        return rank in self._ranks and self._config.torchrun.is_shown(local, STDERR)

    def follow(self, generation: int, ranks: list[int]) -> None:
        """`ranks` are this host's. The generation before is gone, so all of its output is there."""
        self.show(everything=True)
        options, self._sources = self._config.torchrun, []
        self._ranks = ranks
        for local, rank in enumerate(ranks):
            # Every rank's traceback is in its log. The terminal gets only the root cause's.
            omitted = traceback_file(self._run, generation, rank)
            for stream in (STDOUT, STDERR) if self._split else (STDERR,):
                path = self._run.rank_log(generation, rank)
                if self._split:
                    path = stream_file(self._run, generation, rank, stream)
                prefix = line_prefix(self._config, rank) if options.is_teed(local, stream) else b""
                if options.is_shown(local, stream):
                    self._sources.append(_Source(GrowingFile(path, omitted), stream, prefix))

    def show(self, everything: bool = False) -> None:
        for source in self._sources:
            for chunk in source.file.chunks(None if everything else _BYTES_PER_TURN):
                if source.fd in self._gone:
                    break
                if chunk:
                    self._write(source.fd, _dressed(source, chunk))

    def end_line(self) -> None:
        """Before a line of ftsup's own, which goes to stderr."""
        if self._line_is_open:
            self._write(STDERR, b"\n")

    def _write(self, fd: int, data: bytes) -> None:
        if fd == STDERR:
            self._line_is_open = not data.endswith(b"\n")
        left = memoryview(data)
        while left:
            try:
                left = left[os.write(fd, left[:_WRITE_BYTES]) :]
                self.wrote_at = time.monotonic()
            except BlockingIOError:
                select.select([], [fd], [])
            except OSError:
                self._gone.add(fd)
                return


def _dressed(source: _Source, chunk: bytes) -> bytes:
    text = _CONTROLS.sub(lambda match: b"\\x%02x" % match[0][-1], chunk)
    if source.prefix:
        first = b"" if source.in_line else source.prefix
        text = first + text[:-1].replace(b"\n", b"\n" + source.prefix) + text[-1:]
        source.in_line = not text.endswith(b"\n")
    return text
