"""tiercache for fsspec: a read-only filesystem at `tiercache::s3://bucket/key` and `tiercache://s3/bucket/key`."""

from typing import TYPE_CHECKING

from tiercache._base.extras import require

if not TYPE_CHECKING:
    require("fsspec", "fsspec")

from tiercache_adapters.fsspec._filesystem import TiercacheFileSystem

__all__ = ["TiercacheFileSystem"]
