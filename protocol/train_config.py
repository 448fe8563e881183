"""Settings of the built-in GPT-2 trainer: the `[train]` table of a config file.

None means "the default", which depends on the model or the machine. docs/training.md lists them.
"""

from typing import Annotated, Literal

import msgspec

# The upper bounds only keep out infinity and numbers that overflow a tensor's size.
Positive = Annotated[int, msgspec.Meta(gt=0, lt=2**40)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**40)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Fraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]


class TrainConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Literal["tiny", "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"] | None = None
    strategy: Literal["ddp", "fsdp2"] = "ddp"
    steps: Positive | None = None
    seed: Annotated[int, msgspec.Meta(ge=0)] = 1337

    data: str | None = None
    """A file, a folder or a pattern. None: Python's standard library."""
    val_data: str | None = None
    """None: the files of `data` that are named so, or the end of a text."""
    tokenizer: str | None = None
    """A folder with GPT-2's merges.txt. None: from Hugging Face."""
    shuffle: bool | None = None

    n_layer: Annotated[int, msgspec.Meta(gt=0, le=4096)] | None = None
    n_head: Positive | None = None
    n_embd: Positive | None = None
    block_size: Positive | None = None
    vocab_size: Positive | None = None
    dropout: Fraction = 0.0
    init_from: str | None = None
    """A Hugging Face GPT-2 model to start from: its name, or a folder."""

    batch_size: Positive | None = None
    """Sequences in one step, over all ranks."""
    seq_len: Positive | None = None
    """Tokens in a sequence; at most `block_size`."""
    lr: Amount | None = None
    min_lr: Amount | None = None
    warmup_steps: Count | None = None
    decay_steps: Positive | None = None
    """The step at which the cosine reaches `min_lr`."""
    rewarm_steps: Count = 0
    """After a rollback, the rate climbs back to the schedule over this many steps."""
    weight_decay: Amount = 0.1
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    grad_clip: Amount = 1.0
    """0 turns clipping off."""

    # How a step is computed. Left at None, these follow the machine, on a resume too.
    micro_batch_size: Positive | None = None
    precision: Literal["bf16", "fp32"] | None = None
    compile: bool | None = None
    keep_gathered: bool | None = None
    """FSDP2: gather each layer once a step and reduce once, at the cost of memory."""
    activation_checkpointing: bool = False
    deterministic: bool = False
    """Use only deterministic CUDA kernels, so that a resume is exact on a GPU too."""

    eval_every: Count = 250
    """Steps between validations; there is one after the last step too. 0 turns them off."""
    eval_sequences: Positive | None = None
    profile_every: Count = 0
    """Steps between profiles of the time spent communicating. 0 turns them off."""
    peak_tflops: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None = None
    """Of one device, for MFU on hardware that ftsup does not know."""
