"""Turns `--data` into tokens to train on and tokens to validate on."""

import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ftsup.protocol.errors import UsageError
from ftsup.trainer.data.documents import read_pieces
from ftsup.trainer.data.files import find_files, is_validation
from ftsup.trainer.data.kinds import kind_of
from ftsup.trainer.data.shards import open_shard
from ftsup.trainer.data.stream import InMemory, Tokens, TokenStream
from ftsup.trainer.data.tokenizer import single_byte_tokens

# Text without validation files gives up its end: a twentieth, within these bounds.
MIN_HELD_OUT_TOKENS = 1024
MAX_HELD_OUT_TOKENS = 1 << 22
# Every rank holds a text that is read as bytes in its own memory.
MAX_BYTE_TEXT = 1 << 28


@dataclass(frozen=True)
class Corpus:
    train: TokenStream
    val: TokenStream | None
    is_text: bool
    notices: list[str]


def open_corpus(
    data: str | None, val_data: str | None = None, *, as_bytes: bool, tokenizer: str | None = None
) -> Corpus:
    """Text is read as bytes or as GPT-2's tokens; shards are taken as they are."""
    notices = []
    val_files = find_files(val_data) if val_data else []
    if data is None:
        notices.append("no --data was given: training on Python's standard library, byte by byte")
        text = standard_library()
        tokens = text if as_bytes else single_byte_tokens(text)
        train, is_text = TokenStream([InMemory("Python's standard library", tokens)]), True
    else:
        files, named_val = _set_aside(data, val_files)
        val_files = val_files or named_val
        train, is_text = _open(files, as_bytes, tokenizer)
        if not len(train):
            raise UsageError(f"{data} is empty; give a file with some text or tokens in it")

    val = None
    if val_files:
        val, val_is_text = _open(val_files, as_bytes and is_text, tokenizer)
        if as_bytes and is_text and not val_is_text:
            raise UsageError(
                f"{val_files[0]} holds tokens, and the training text is read as bytes; validate "
                "on text, or run both through `ftsup data prepare`"
            )
        if not len(val):
            raise UsageError(f"the validation file {val_files[0]} is empty; fill or remove it")
    elif is_text:
        train, val = _hold_out(train)
    return Corpus(train, val, is_text, notices)


def standard_library() -> np.ndarray[tuple[int], np.dtype[np.uint8]]:
    """Its top-level modules: a few MB that no installed package changes."""
    folder = Path(sysconfig.get_path("stdlib"))
    names = sorted(path.name for path in folder.glob("[a-z]*.py"))
    text = b"".join((folder / n).read_bytes() for n in names if not n.endswith("customize.py"))
    if not text:
        raise UsageError(f"this Python has no source files in {folder} to train on; give --data")
    return np.frombuffer(text, np.uint8)


def _set_aside(data: str, val_files: list[Path]) -> tuple[list[Path], list[Path]]:
    """The files to train on, and those whose names mark them for validation."""
    files = find_files(data)
    # A file that is named outright is meant, whatever it is called.
    named_val = [] if files == [Path(data)] else [path for path in files if is_validation(path)]
    excluded = {*named_val, *val_files}
    if val_files:
        same = {path.resolve() for path in val_files}
        excluded |= {path for path in files if path.resolve() in same}
    if not (files := [path for path in files if path not in excluded]):
        raise UsageError(f"{data} holds only validation files; add some to train on")
    return files, named_val


def _open(files: list[Path], as_bytes: bool, tokenizer: str | None) -> tuple[TokenStream, bool]:
    kinds = {path: kind_of(path) for path in files}
    texts = [path for path in files if not kinds[path].is_shard]
    if not texts:
        return TokenStream([open_shard(path, kinds[path]) for path in files]), False
    if len(texts) < len(files):
        binary = next(path for path in files if kinds[path].is_shard)
        raise UsageError(f"{texts[0]} is text and {binary} is not; give files of one kind")
    name = str(files[0]) if len(files) == 1 else f"the text in {files[0].parent}"
    return TokenStream([InMemory(name, _bytes_of(files))]), True


def _bytes_of(files: list[Path]) -> Tokens:
    text = bytearray()
    for path in files:
        for piece in read_pieces(path):
            if piece.opens_document and text:
                text += b"\n\n"
            text += piece.text.encode(errors="replace")
            if len(text) > MAX_BYTE_TEXT:
                raise UsageError(
                    f"{path} makes over {MAX_BYTE_TEXT >> 20} MiB of text, too much to hold as "
                    "bytes; turn it into shards with `ftsup data prepare`"
                )
    return np.frombuffer(text, np.uint8)


def _hold_out(text: TokenStream) -> tuple[TokenStream, TokenStream | None]:
    held_out = min(len(text) // 20, MAX_HELD_OUT_TOKENS)
    if held_out < MIN_HELD_OUT_TOKENS:
        return text, None
    (source,) = text.sources
    train, val = np.split(source.tokens(), [len(text) - held_out])
    return TokenStream([InMemory(source.name, train)]), TokenStream([InMemory(source.name, val)])
