"""Which files a path means: a file, a folder, an archive or a pattern."""

import fnmatch
import glob
import os
import re
from pathlib import Path

from ftsup.protocol.errors import UsageError
from ftsup.trainer.data.choice import HIDDEN, choose_documents, is_hidden, natural, open_up
from ftsup.trainer.data.kinds import (
    SHARD_SUFFIXES,
    TEXT_SUFFIXES,
    Kind,
    marked_kind,
    read_head,
    suffix_of,
)
from ftsup.trainer.data.notices import LeftOut, left_out_notices
from ftsup.trainer.data.sources import is_archive, members, stored_file

_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation)(?![a-z])", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)


def is_validation(path: Path) -> bool:
    """By the last such word in the file's name or, failing any, by its folder or its archive."""
    marks = [(m.start(), True) for m in _VALIDATION.finditer(path.name)]
    marks += [(m.start(), False) for m in _TRAINING.finditer(path.name)]
    if marks:
        return max(marks)[1]
    if _VALIDATION.fullmatch(path.parent.name):
        return True
    stored = stored_file(path)
    return stored != path and not _TRAINING.fullmatch(path.parent.name) and is_validation(stored)


def find_files(
    spec: str, shards: bool = True, *, field: str = "text", left_out: LeftOut | None = None
) -> list[Path]:
    """In natural order. Where token shards lie among other files, only the shards count.

    Every file or folder that `spec` covers and that does not count is added to `left_out`.
    """
    reasons: LeftOut = {}
    is_folder = os.path.isdir(spec)
    if is_folder:
        files = _walk(Path(spec), reasons)
    else:
        files = [Path(spec)] if os.path.lexists(spec) else _matches(spec, reasons)
    if shards and (chosen := [path for path in files if _is_shard(path)]):
        reasons |= dict.fromkeys(set(files) - set(chosen), "beside token shards, only they count")
    elif is_folder:
        chosen = choose_documents(files, field, reasons)
    else:
        archives = set(filter(is_archive, files))
        inside = [path for archive in archives for path in open_up(archive, reasons)]
        chosen = [path for path in files if path not in archives]
        chosen += choose_documents(inside, field, reasons)
    reasons = {path: reasons[path] for path in sorted(reasons, key=natural)}
    if not chosen:
        wanted = "token shards (.bin, .npy) and no " if shards and is_folder else ""
        raise UsageError(
            f"{spec} holds no {wanted}text, JSON, CSV, Parquet or Arrow files to read; name the "
            f"files with a pattern, as in '{os.path.join(spec, '*.py')}'"
            + "".join(f"\n{line}" for line in left_out_notices(reasons, 10)[:10])
        )
    if left_out is not None:
        left_out |= reasons
    return sorted(chosen, key=natural)


def reaches_into_archives(spec: str) -> bool:
    """For a `spec` that `find_files` accepts."""
    return not os.path.lexists(spec) and all(map(os.path.isdir, _glob(spec)))


def _matches(pattern: str, reasons: LeftOut) -> list[Path]:
    matches = [Path(name) for name in _glob(pattern)]
    files = [path for path in matches if not os.path.isdir(path)] or _matches_in_archives(pattern)
    if not files:
        problem = "matches no file" if glob.has_magic(pattern) else "does not exist"
        raise UsageError(f"the data path {pattern} {problem}; give a file, a folder or a pattern")
    folders = set(matches) - set(files) - {parent for path in files for parent in path.parents}
    reasons |= dict.fromkeys(folders, "a folder; ** in a pattern reaches into folders")
    return files


def _matches_in_archives(pattern: str) -> list[Path]:
    whole = Path(pattern).absolute()
    for outer in whole.parents:
        if os.path.isdir(outer):
            break
        found = [outer] if os.path.isfile(outer) else map(Path, _glob(str(outer)))
        if archives := list(filter(is_archive, found)):
            inner = str(whole.relative_to(outer)).replace("**/", "*")
            return [
                path
                for archive in archives
                for path in members(archive)
                if (name := str(path.relative_to(archive))) == inner
                or (fnmatch.fnmatchcase(name, inner) and not is_hidden(Path(name)))
            ]
    return []


def _glob(pattern: str) -> list[str]:
    # Brackets in the name of a folder that exists are no pattern.
    base = next(parent for parent in Path(pattern).absolute().parents if os.path.isdir(parent))
    rest = Path(pattern).absolute().relative_to(base)
    return [str(base / name) for name in glob.glob(str(rest), root_dir=base, recursive=True)]


def _walk(folder: Path, reasons: LeftOut) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}")

    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        hidden = {name for name in folders if name.startswith((".", "__"))}
        hidden |= {name for name in names if name.startswith(".")}
        reasons |= {Path(parent, name): HIDDEN for name in hidden}
        folders[:] = set(folders) - hidden
        links = [path for name in folders if (path := Path(parent, name)).is_symlink()]
        reasons |= dict.fromkeys(links, "a link to a folder; name it, or use a pattern, to read it")
        files += [Path(parent, name) for name in names if name not in hidden]
    return files


def _is_shard(path: Path) -> bool:
    suffix = suffix_of(path)
    if suffix in SHARD_SUFFIXES or suffix in TEXT_SUFFIXES or not os.path.isfile(path):
        return suffix in SHARD_SUFFIXES
    return marked_kind(read_head(path)) in (Kind.LLMC, Kind.NPY)
