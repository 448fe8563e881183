"""Where `torch.compile` keeps its results."""

import os
import tempfile

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def is_default(folder: str | None) -> bool:
    """Importing the compiler sets the variable, so its being set does not show a user's choice."""
    return (folder or "").startswith(os.path.join(tempfile.gettempdir(), "torchinductor_"))
