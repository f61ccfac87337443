"""What a user asks to open: the URLs, the format and the options. No I/O."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tiercache._base.arguments import one_of
from tiercache._base.urls import as_url
from tiercache._client.cache import Cache
from tiercache._datasets.in_memory import InMemory
from tiercache._formats import detection, registry
from tiercache._formats.common import tabular
from tiercache._formats.files import ImageFolderFormat
from tiercache._formats.templates import checked_templates
from tiercache.errors import ConfigError

CLIP_OPTIONS = ("frames", "step", "fps", "stride")


def _asks_for_clips(options: dict[str, Any]) -> bool:
    return bool(options.keys() & {"frames", "step", "fps"}) or str(options.get("stride")) == "random"


@dataclass(frozen=True)
class OpenRequest:
    """What the user asked for. With a cache's overrides and a digest, it is all that a pickle holds."""

    urls: tuple[str, ...]
    format: str
    on_error: str
    options: dict[str, Any]
    thorough: bool = False
    may_scan: bool = True
    split: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    encoding: dict[str, Any] = field(default_factory=dict)
    """The `tokenizer` and the `field` for a manifest of counted documents."""
    table: InMemory | None = None
    """A table in memory, in the place of URLs."""

    @classmethod
    def of_table(
        cls, cache: Cache, table: object, format: str, on_error: str, options: dict[str, Any]
    ) -> "OpenRequest":
        request = cls.of("table", format, on_error, options)
        rows = request.for_rows() or request
        if others := [*rows.options.keys() - {"columns"}, *["split"] * bool(request.split)]:
            raise ConfigError(f"a table in memory has no option {others[0]!r}: its options are columns and files")
        if rows.format not in ("auto", "arrow"):
            raise ConfigError(f"a table in memory cannot have format={format!r}: leave format out")
        columns = tabular.checked_columns(rows.options).get("columns")
        return replace(request, urls=("the table in memory",), table=InMemory.of(cache, table, columns))

    @classmethod
    def of(cls, url: object, format: str, on_error: str, options: dict[str, Any]) -> "OpenRequest":
        if isinstance(url, Mapping):
            raise ConfigError("cannot open a dict: pass URLs, or make a table of its columns with pyarrow.table(...)")
        urls: list[Any] = list(url) if isinstance(url, Iterable) and not isinstance(url, str | bytes) else [url]
        if not urls or not all(isinstance(item, str | os.PathLike) and item != "" for item in urls):
            raise ConfigError(
                f"cannot open {url!r}: pass a URL like s3://bucket/prefix/, a path, a list of them, a manifest, "
                "or a table that has the Arrow stream interface"
            )
        options = {name: value for name, value in options.items() if value is not None}
        encoding: dict[str, Any] = {name: options.pop(name) for name in ("tokenizer", "field") if name in options}
        split, files = options.pop("split", None), checked_templates(options.pop("files", {}))
        if split is not None and not (isinstance(split, str) and split):
            raise ConfigError(f'split cannot be {split!r}: pass one name, such as "train", or "all"')
        if format != "auto":
            registry.named(format)
        elif _asks_for_clips(options):
            format = "video"
        names = tuple(as_url(os.fsdecode(item)) for item in urls)
        return cls(
            names,
            format,
            one_of(on_error, "on_error", ("raise", "skip")),
            options,
            encoding=encoding,
            split=split,
            files=files,
        )

    def for_rows(self) -> "OpenRequest | None":
        """Return the request without what makes clips, or None if it asks for none."""
        if self.format != "video" and not _asks_for_clips(self.options):
            return None
        options = {name: value for name, value in self.options.items() if name not in CLIP_OPTIONS}
        return replace(self, format="auto" if self.format == "video" else self.format, options=options)

    @property
    def names_no_format(self) -> bool:
        return self.format == "auto" and not self.options

    @property
    def classes(self) -> list[str]:
        given = {name: value for name, value in self.options.items() if name == "classes"}
        return list(ImageFolderFormat.checked_options(given).get("classes", []))

    @property
    def likely_format(self) -> str:
        """The format, as far as it is known before the objects are."""
        return detection.by_options(self.options) or "auto" if self.format == "auto" else self.format
