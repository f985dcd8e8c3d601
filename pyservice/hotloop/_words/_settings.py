"""The settings that decide what a run computes, checked."""

from __future__ import annotations

from typing import Any, NamedTuple

from hotloop._errors import InputError
from hotloop._settings import choice, flag, real, whole
from hotloop._words._files import ENCODING_ERRORS, check_encoding

MAX_VOCAB = 2**31 - 1


class Settings(NamedTuple):
    dim: int
    window: int
    negative: int
    min_count: int
    epochs: int
    sample: float
    lr: float
    min_lr: float
    seed: int
    max_vocab: int | None
    lowercase: bool
    encoding: str | None
    encoding_errors: str
    vocab: int | None
    separator: int | None


def check_settings(**given: Any) -> Settings:
    def optional(name: str, lowest: int) -> int | None:
        return None if given[name] is None else whole(name, given[name], lowest, MAX_VOCAB)

    settings = Settings(
        dim=whole("dim", given["dim"], 1, 4096),
        window=whole("window", given["window"], 1, 1000),
        negative=whole("negative", given["negative"], 1, 100),
        min_count=whole("min_count", given["min_count"], 0, 2**62),
        epochs=whole("epochs", given["epochs"], 1, 100_000),
        sample=real("sample", given["sample"], 0, 1),
        lr=real("lr", given["lr"], 0, 1),
        min_lr=real("min_lr", given["min_lr"], 0, 1),
        seed=whole("seed", given["seed"], 0, 2**63 - 1),
        max_vocab=optional("max_vocab", 1),
        lowercase=flag("lowercase", given["lowercase"]),
        encoding=check_encoding(given["encoding"]),
        encoding_errors=choice("encoding_errors", given["encoding_errors"], ENCODING_ERRORS),
        vocab=optional("vocab", 1),
        separator=optional("separator", 0),
    )
    if settings.min_lr > settings.lr:
        raise InputError(
            f"min_lr is {settings.min_lr}, but the rate falls to it from lr, which is "
            f"{settings.lr}. Lower min_lr."
        )
    return settings
