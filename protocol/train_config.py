"""Settings of the built-in GPT-2 trainer: the `[train]` table of a config file."""

from typing import Annotated, Literal

import msgspec

Positive = Annotated[int, msgspec.Meta(gt=0)]


class TrainConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Literal["tiny", "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"] | None = None
    strategy: Literal["ddp", "fsdp2"] = "ddp"
    steps: Positive | None = None
    seed: Annotated[int, msgspec.Meta(ge=0)] = 1337
    data: str | None = None
