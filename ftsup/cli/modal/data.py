"""Where the built-in trainer's data comes from on Modal, and how large its state is."""

import glob
import math
import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash
from msgspec.structs import replace

from ftsup.protocol.config import RunConfig
from ftsup.protocol.errors import UsageError
from ftsup.protocol.train_config import TrainConfig
from ftsup.supervisor.modal.job import DATA_MOUNT, FINEWEB, PATH_SETTINGS, Options
from ftsup.supervisor.modal.shelf import blocks_of
from ftsup.trainer.data.download import TRAIN_SHARDS, shard_names
from ftsup.trainer.data.files import find_files, reaches_into_archives
from ftsup.trainer.data.kinds import kind_of
from ftsup.trainer.data.notices import LeftOut, left_out_notices
from ftsup.trainer.data.sources import close_archives, stored_file
from ftsup.trainer.data.tokenizer import GPT2_VOCAB_SIZE
from ftsup.trainer.gpt2.recipe import PRESETS, Recipe, fill_defaults
from ftsup.trainer.gpt2.settings import check_world_size

_SHARD_TOKENS = 100_000_000
# Weights and Adam's two moments, in fp32.
_STATE_BYTES_PER_PARAMETER = 12


@dataclass(frozen=True)
class Upload:
    folder: str
    """On the data Volume."""
    files: dict[str, Path]
    bytes: int
    notices: list[str] = field(default_factory=list)
    """Name the files that stay behind, which the container cannot know of."""


def recipe_of(config: RunConfig) -> Recipe:
    """As far as it can be known without the data, which is enough for sizes."""
    train = config.train or TrainConfig()
    if train.model is None and train.init_from is not None:
        pretrained = train.init_from.rpartition("/")[2]
        train = replace(train, model=pretrained if pretrained in PRESETS else "gpt2")
    train = fill_defaults(train, "cuda" if config.device == "cuda" else "cpu")
    recipe = Recipe.of(replace(train, vocab_size=train.vocab_size or GPT2_VOCAB_SIZE))
    check_world_size(recipe, config.world_size)
    return recipe


def state_bytes(recipe: Recipe) -> int:
    return _STATE_BYTES_PER_PARAMETER * recipe.shape.parameters


def place_paths(train: dict[str, Any], options: Options) -> list[Upload]:
    """Rewrites the paths in `train` to what the container will see."""
    uploads = []
    for name in PATH_SETTINGS:
        if (spec := train.get(name)) is None:
            continue
        if not isinstance(spec, str) or not spec.strip():
            raise UsageError(f"{name} must be a path; give one, or leave it out")
        local, mounts = os.path.expanduser(spec), (DATA_MOUNT, *options.volumes)
        if any(PurePosixPath(spec).is_relative_to(mount) for mount in mounts):
            continue
        if name == "init_from" and not os.path.isdir(local):
            continue
        if name == "data" and Path(spec).name == "fineweb-edu" and not os.path.exists(local):
            train[name] = FINEWEB
            continue
        upload, train[name] = _upload(local, is_data=name in ("data", "val_data"))
        uploads.append(upload)
    return uploads


def choose_shards(settings: dict[str, Any], options: Options, recipe: Recipe) -> list[str]:
    """Notes the choice in `settings` and `options`, so that a resume makes the same one."""
    train = settings.setdefault("train", {})
    if "data" not in train and (recipe.train.model != "tiny" or options.shards):
        train["data"] = FINEWEB
    if train.get("data") != FINEWEB:
        options.shards = None
        return []
    if options.shards is None:
        needed = math.ceil(recipe.steps * recipe.tokens_per_step / _SHARD_TOKENS)
        options.shards = min(needed, TRAIN_SHARDS)
    return shard_names(options.shards)


def _upload(spec: str, is_data: bool) -> tuple[Upload, str]:
    left_out: LeftOut = {}
    if is_data:
        paths = find_files(spec, left_out=left_out)
        for path in paths:
            kind_of(path)
        close_archives()
        if reaches_into_archives(spec):
            raise UsageError(
                f"{spec} is part of an archive, and only whole files are sent to Modal; give the "
                "archive, or the shards that `ftsup data prepare` makes of this part"
            )
        paths = list(dict.fromkeys(map(stored_file, paths)))
    elif os.path.isdir(spec):
        paths = sorted(path for path in Path(spec).iterdir() if path.is_file())
    else:
        paths = [Path(spec)] if os.path.isfile(spec) else []
    if not paths:
        raise UsageError(f"{spec} does not exist, or holds no files; check the path")
    paths = [Path(os.path.abspath(path)) for path in paths]
    # The folder's own name goes along, since it can mark files as validation data.
    base = Path(os.path.commonpath([path.parent for path in paths]))
    files = {str(path.relative_to(base.parent)): path for path in paths}
    digest = xxhash.xxh3_128()
    for name, path in files.items():
        try:
            digest.update(f"{name}\0{path.stat().st_size}\0".encode())
            with path.open("rb") as file:
                for block in blocks_of(file):
                    digest.update(block)
        except (OSError, UnicodeError) as error:
            raise UsageError(f"cannot send {path} to Modal: {error}") from None
    folder = f"/uploads/{digest.hexdigest()}"
    within = next(iter(files)) if os.path.isfile(spec) else base.name
    if is_data and not os.path.exists(spec) and glob.has_magic(spec):
        # A pattern may have chosen files that a folder's name alone would not.
        within = f"{within}/**/*"
    size = sum(path.stat().st_size for path in paths)
    return Upload(folder, files, size, left_out_notices(left_out)), f"{DATA_MOUNT}{folder}/{within}"
