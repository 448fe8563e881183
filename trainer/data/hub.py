"""Files from Hugging Face, and the folder in which ftsup keeps what it can make again."""

import os
import tempfile
from pathlib import Path

from ftsup.protocol.errors import UsageError


class NoSuchFile(UsageError):
    """A repository, or a local copy of one, lacks a file."""


def fetch(repo: str, name: str, remedy: str, *, dataset_into: Path | None = None) -> Path:
    """A model's file, from Hugging Face's cache if it is there; or a data set's, into a folder.

    `remedy` tells the user where a copy that they fetch themselves would go.
    """
    import huggingface_hub as hub
    from huggingface_hub import errors

    repo_type = "dataset" if dataset_into else None
    try:
        if not dataset_into and isinstance(cached := hub.try_to_load_from_cache(repo, name), str):
            return Path(cached)
        return Path(hub.hf_hub_download(repo, name, repo_type=repo_type, local_dir=dataset_into))
    except errors.HFValidationError:
        raise UsageError(f"{repo!r} is neither a folder nor a name on Hugging Face") from None
    except errors.RepositoryNotFoundError:
        raise UsageError(
            f"{repo} is neither a folder nor a repository that Hugging Face lets you read; check "
            "the name, or log in with `hf auth login`"
        ) from None
    except errors.LocalEntryNotFoundError as error:
        reason = _first_line(error.__cause__ or error)
    except errors.EntryNotFoundError:
        raise NoSuchFile(f"{repo} on Hugging Face has no file {name}") from None
    except Exception as error:  # The hub's HTTP library, and so its errors, vary by version.
        reason = _first_line(error)
    url = hub.hf_hub_url(repo, name, repo_type=repo_type)
    raise UsageError(f"cannot download {url} ({reason}). {remedy}")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__


def cache_dir(purpose: str) -> Path:
    """Under $FTSUP_CACHE_DIR or ~/.cache/ftsup; with a read-only home, under /tmp."""
    if chosen := os.environ.get("FTSUP_CACHE_DIR"):
        roots = [Path(chosen).absolute()]
    else:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        roots = [Path(home, "ftsup"), Path(tempfile.gettempdir(), f"ftsup-cache-{os.getuid()}")]
    for root in roots:
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            (root / purpose).mkdir(exist_ok=True)
        except OSError:
            continue
        # Compiled code is loaded from here, so another user's folder will not do.
        if os.access(root / purpose, os.W_OK) and (chosen or root.stat().st_uid == os.getuid()):
            return root / purpose
    raise UsageError(f"cannot write to {roots[0]}; set FTSUP_CACHE_DIR to a folder of your own")
