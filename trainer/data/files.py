"""Which files a path means: a file, a folder or a pattern."""

import glob
import os
import re
from pathlib import Path

from ftsup.protocol.errors import UsageError
from ftsup.trainer.data.kinds import (
    SHARD_SUFFIXES,
    TEXT_SUFFIXES,
    Kind,
    marked_kind,
    read_head,
    suffix_of,
)

_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation)(?![a-z])", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
# What lies beside the data in a data set's folder.
_PAPERWORK = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict|state)(\.|$)", re.I)


def is_validation(path: Path) -> bool:
    """By the last such word in the file's name or, failing any, by its folder's name."""
    marks = [(m.start(), True) for m in _VALIDATION.finditer(path.name)]
    marks += [(m.start(), False) for m in _TRAINING.finditer(path.name)]
    return max(marks)[1] if marks else _VALIDATION.fullmatch(path.parent.name) is not None


def find_files(spec: str, shards: bool = True) -> list[Path]:
    """In natural order. Where token shards lie among other files, only the shards count."""
    if os.path.isdir(spec):
        files = _walk(Path(spec))
        chosen = _shards_among(files) if shards else []
        chosen = chosen or [path for path in files if _is_document(path)]
        if not chosen:
            wanted = "token shards (.bin, .npy) and no " if shards else ""
            raise UsageError(
                f"{spec} holds no {wanted}.txt, .md, .jsonl or .parquet files; name the files "
                f"with a pattern, as in '{os.path.join(spec, '*.py')}'"
            )
    elif os.path.lexists(spec):
        return [Path(spec)]
    else:
        files = [Path(name) for name in _glob(spec) if not os.path.isdir(name)]
        if not files:
            problem = "matches no file" if glob.has_magic(spec) else "does not exist"
            raise UsageError(f"the data path {spec} {problem}; give a file, a folder or a pattern")
        chosen = (_shards_among(files) if shards else []) or files
    return sorted(chosen, key=_natural)


def _glob(pattern: str) -> list[str]:
    # Brackets in the name of a folder that exists are no pattern.
    base = next(parent for parent in Path(pattern).absolute().parents if os.path.isdir(parent))
    rest = Path(pattern).absolute().relative_to(base)
    return [str(base / name) for name in glob.glob(str(rest), root_dir=base, recursive=True)]


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}")

    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return files


def _shards_among(files: list[Path]) -> list[Path]:
    return [path for path in files if _is_shard(path)]


def _is_shard(path: Path) -> bool:
    suffix = suffix_of(path)
    if suffix in SHARD_SUFFIXES or suffix in TEXT_SUFFIXES or not os.path.isfile(path):
        return suffix in SHARD_SUFFIXES
    return marked_kind(read_head(path)) in (Kind.LLMC, Kind.NPY)


def _is_document(path: Path) -> bool:
    return suffix_of(path) in {*TEXT_SUFFIXES, ".parquet"} and not _PAPERWORK.match(path.name)


def _natural(path: Path) -> tuple[list[int | str], str]:
    """shard_2 comes before shard_10."""
    parts = re.split(r"([0-9]+)", str(path).lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)
