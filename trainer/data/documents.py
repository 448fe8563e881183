"""Reads documents from text, JSON Lines and Parquet files, a piece at a time."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ftsup.protocol.errors import UsageError
from ftsup.trainer.data.kinds import GZIP_MAGIC, Kind, encoding_of, kind_of

PIECE_CHARS = 1 << 18
MAX_PIECE_CHARS = 1 << 20
# GPT-2 never joins a word to the white space after it, so a cut here changes no token.
_LAST_CUT = re.compile(r".*\S(?=[ \n\t])", re.DOTALL)
_UNDECODED = re.compile("[\x00\udc80-\udcff]")


class Piece(NamedTuple):
    text: str
    opens_document: bool


def read_pieces(
    path: Path, field: str = "text", on_read: Callable[[int], None] = lambda position: None
) -> Iterator[Piece]:
    """A text file is one document; a record or a row is one. Blank documents are left out.

    `on_read` is told how many of the file's bytes are done.
    """
    kind = kind_of(path)
    if kind.is_shard:
        raise UsageError(
            f"{path} is binary, and looks like {kind.value}; give text, JSON Lines or Parquet. "
            "Token shards go straight to --data"
        )
    try:
        if kind is Kind.PARQUET:
            yield from _documents(_parquet(path, field, on_read))
            return
        with path.open("rb") as raw, _decoded(raw) as file:
            pieces = (
                _documents(_jsonl(path, file, field)) if kind is Kind.JSONL else _text(path, file)
            )
            for piece in pieces:
                on_read(raw.tell())
                yield piece
    except UnicodeError:
        raise UsageError(
            f"{path} is damaged or truncated UTF-16 or UTF-32; save it again"
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise UsageError(f"{path} is a truncated or damaged gzip file; fetch it again") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None


def _decoded(raw: io.BufferedReader) -> IO[str]:
    """Without its byte order mark, and with every kind of line end as a newline."""
    binary = gzip.GzipFile(fileobj=raw) if raw.peek(3).startswith(GZIP_MAGIC) else raw
    encoding = encoding_of(binary.peek(4))
    # Bad bytes are let through here and found by `_check`, which knows their line.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    return io.TextIOWrapper(binary, encoding, errors)


def _check(path: Path, text: str, first_line: int) -> None:
    if not (found := _UNDECODED.search(text)):
        return
    line = first_line + text.count("\n", 0, found.start())
    if found[0] == "\0":
        problem = "has a NUL byte, so it is binary, or UTF-16 with no byte order mark"
    else:
        problem = f"is not UTF-8 (byte 0x{ord(found[0]) & 0xFF:02X}); it may be Windows-1252"
    raise UsageError(f"{path}, line {line:,}, {problem}. Save it as UTF-8, for example with iconv")


def _text(path: Path, file: IO[str]) -> Iterator[Piece]:
    line, rest, opens = 1, "", True
    while more := file.read(PIECE_CHARS):
        _check(path, more, line)
        line += more.count("\n")
        rest += more
        # Text with no white space at all has to be cut somewhere.
        cut = found.end() if (found := _LAST_CUT.match(rest)) else 0
        cut = cut or (len(rest) if len(rest) > MAX_PIECE_CHARS else 0)
        if cut:
            yield Piece(rest[:cut], opens)
            rest, opens = rest[cut:], False
    if rest.strip() or (rest and not opens):
        yield Piece(rest, opens)


def _documents(texts: Iterator[str | None]) -> Iterator[Piece]:
    for text in texts:
        if text and not text.isspace():
            yield Piece(text.replace("\r\n", "\n"), True)


def _jsonl(path: Path, file: IO[str], field: str) -> Iterator[str | None]:
    for number, line in enumerate(file, 1):
        _check(path, line, number)
        # Files that were joined end to end keep their byte order marks.
        line = line.strip().lstrip("\ufeff")
        if not line:
            continue
        where = f"{path}, line {number:,},"
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else "too large"
            raise UsageError(
                f"{where} is not valid JSON ({reason}); JSON Lines has one whole object on each "
                "line. `jq -c .` makes that of indented objects, and `jq -c '.[]'` of an array"
            ) from None
        for item in record if isinstance(record, list) else [record]:
            yield _text_of(item, field, where)


def _text_of(record: object, field: str, where: str) -> str | None:
    if isinstance(record, dict):
        record = record[_find_field(list(record), field, where)]
    if record is None or isinstance(record, str):
        return record
    raise UsageError(
        f"{where} has {type(record).__name__} where the text should be; each record needs a "
        f"string under {field!r}, or `ftsup data prepare --field` names another key"
    )


def _find_field(names: list[str], field: str, where: str) -> str:
    if field in names:
        return field
    alike = [name for name in names if name.strip().lower() == field.strip().lower()]
    if len(alike) != 1:
        raise UsageError(
            f"{where} has no field {field!r}, only {', '.join(names[:12]) or 'an empty record'}; "
            "name the one with the text in `ftsup data prepare --field`"
        )
    return alike[0]


def _parquet(path: Path, field: str, on_read: Callable[[int], None]) -> Iterator[str | None]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UsageError(f"reading {path} needs pyarrow; run `pip install pyarrow`") from None
    try:
        with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw) as file:
            column = _find_field(file.schema_arrow.names, field, str(path))
            size, done = path.stat().st_size, 0
            for batch in file.iter_batches(256, columns=[column]):
                for value in batch.column(0).to_pylist():
                    yield _text_of(value, field, f"{path}, column {column!r},")
                done += len(batch)
                on_read(size * done // max(1, file.metadata.num_rows))
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UsageError(f"{path} is truncated or damaged ({error}); fetch it again") from None
