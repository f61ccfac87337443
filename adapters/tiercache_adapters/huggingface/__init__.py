"""tiercache for Hugging Face: transformers' `Trainer` with tiercache's loader."""

from typing import TYPE_CHECKING

from tiercache._base.extras import require

if not TYPE_CHECKING:
    for _name in ("transformers", "accelerate", "torch"):
        require(_name, "huggingface")

from tiercache_adapters.huggingface._trainer import Trainer

__all__ = ["Trainer"]
