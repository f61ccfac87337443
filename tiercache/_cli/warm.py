"""Filling the cache before a job."""

import contextlib
from dataclasses import fields, replace
from typing import Any

import click

from tiercache._base import signatures
from tiercache._base.extras import MissingExtraError
from tiercache._base.objects import ObjectTable
from tiercache._base.progress import progress
from tiercache._base.units import format_size, format_usd, parse_duration, parse_size
from tiercache._cli.job_shape import JobShape, job_options
from tiercache._cli.options import json_option, print_json, required, with_dataset, with_settings
from tiercache._client.cache import Cache
from tiercache._client.finding import FoundObjects, pattern_start
from tiercache._client.warming import Outcome, Work
from tiercache._datasets.attached import Attached
from tiercache._datasets.base import Dataset
from tiercache._datasets.clips import TableClips
from tiercache._datasets.indexing import format_of, indexing_job
from tiercache._datasets.locating import locate
from tiercache._datasets.mixing import Mix
from tiercache._datasets.opening import has_files, open_dataset
from tiercache._datasets.request import OpenRequest
from tiercache._datasets.stored import Stored
from tiercache._datasets.text.counted import Counted
from tiercache._datasets.text.packed import Sequences
from tiercache._decoders.images.image import Image
from tiercache._formats import detection, registry
from tiercache._formats.base import NotIndexedError
from tiercache._tools import warming
from tiercache.errors import ConfigError, DatasetError, StoreError

_SHOWN_ERRORS = 10
_SEPARATE_URLS = 16
_MAX_PIN_DAYS = 3650
_NO_ROOM_FOR_PIXELS = (
    "the pixels do not fit in the room to spare: raise TIERCACHE_DISK_LIMIT, evict other data, "
    "or pass --max-side or --best-effort"
)
_IN_FILE_ORDER = JobShape(batch_size=4096, shuffle="false")


def _each(request: OpenRequest) -> list[OpenRequest]:
    """A few URLs are likely as many datasets, which the cache should tell apart."""
    urls = dict.fromkeys(request.urls)
    given = registry.FORMATS.get(request.format), *map(registry.OPTIONS.get, request.options)
    is_one_dataset = len(urls) > _SEPARATE_URLS or any(one and one.joins_urls for one in given)
    return [request] if is_one_dataset else [replace(request, urls=(url,)) for url in urls]


def _whole_folders(request: OpenRequest) -> list[str]:
    """Return the URLs, as folders, of which the request takes all the data if they prove to be folders."""
    if not request.names_no_format or request.files or request.split or len(request.urls) > _SEPARATE_URLS:
        return []
    return [url.removesuffix("/") + "/" for url in request.urls if pattern_start(url) is None]


def _named_formats(found: FoundObjects) -> set[str]:
    return {name for url in found.objects.urls if (name := registry.by_name(found.bare(url[len(found.root) :])))}


def _whole(cache: Cache, request: OpenRequest, found: FoundObjects, objects: ObjectTable, formats: set[str]) -> Work:
    """The objects, and the files of counts and offsets that a job reads when it opens them in these formats."""
    beside = {info for name in formats for info in indexing_job(cache, request, found, registry.named(name)).side_files}
    others = sorted(info for info in beside if not objects.find(info.url))
    return [*(warming.whole_objects(ObjectTable.of(others)) if others else []), *warming.whole_objects(objects)]


def _every_object(cache: Cache, request: OpenRequest, found: FoundObjects) -> Work:
    if not len(objects := found.where()):
        raise DatasetError(f"{found.description} has no data, only markers and notes: check the prefix")
    formats = {name for name in _named_formats(found) if registry.FORMATS[name].warms_side_files}
    try:
        return _whole(cache, request, found, objects, formats)
    except MissingExtraError:  # whoever warms a node need not be able to read the data
        return warming.whole_objects(objects)


def _all_of(cache: Cache, request: OpenRequest, missing: list[StoreError], opened: list[Dataset]) -> Work:
    """Return all the ranges of a request. Unless it may scan, no shard is read, so checks and dry runs are cheap."""
    found = locate(cache, request, missing)
    takes_all = request.names_no_format and not request.files  # whatever a metadata file says
    if not isinstance(found, FoundObjects) or (not (takes_all and found.sweeps) and has_files(cache, request, found)):
        return _samples(open_dataset(cache, request, found), opened)
    if request.names_no_format and not detection.is_only_indexes(found):
        return _every_object(cache, request, found)
    if not (kind := format_of(cache, request, found)).warms_whole_objects:
        with contextlib.suppress(NotIndexedError):
            return _samples(open_dataset(cache, request, found), opened)
    return _whole(cache, request, found, kind.objects_of(found), {kind.name})


def _unmixed(data: Dataset) -> list[Dataset]:
    """Return a mix's sources, or any other dataset alone. A mix's epoch may repeat a source millions of times."""
    return [source for part in data.parts() for source in _unmixed(part)] if isinstance(data, Mix) else [data]


def _samples(data: Dataset, opened: list[Dataset]) -> Work:
    if isinstance(data, Mix):
        return [work for source in _unmixed(data) for work in _samples(source, opened)]
    opened.append(data)
    while isinstance(data, Sequences | Counted):  # which read all of their documents
        data = data.base
    if isinstance(data, Stored) and not (isinstance(data, TableClips) and data.reads_rows):
        reads_base = isinstance(data, Attached) and data.reads_base
        return warming.all_samples(data) + (_samples(data.parts()[0], []) if reads_base else [])
    return warming.scheduled(data, _IN_FILE_ORDER.schedule(data), None, any_seed=True)


def _work(
    cache: Cache,
    request: OpenRequest,
    shape: JobShape,
    limit_bytes: int | None,
    missing: list[StoreError],
    opened: list[Dataset],
) -> Work:
    """Return the ranges to warm. What cannot be found or listed goes into `missing`, and the rest is still warmed.

    The datasets that had to be opened go into `opened`.
    """
    try:
        if shape:
            opened.append(data := open_dataset(cache, request))
            return warming.scheduled(data, shape.schedule(data), limit_bytes)
    except NotIndexedError as error:
        click.echo(f"tiercache: {error}. Without one a job reads every shard, so this counts them all", err=True)
        limit_bytes = None
    except StoreError as error:
        missing.append(error)
        return []
    work: Work = []
    for one in _each(request):
        try:
            work += _all_of(cache, one, missing, opened)
        except StoreError as error:
            missing.append(error)
    work = warming.without_repeats(work)
    return warming.in_order(
        [(table, ranges.tagged(number)) for number, (table, ranges) in enumerate(work)], limit_bytes
    )


def _image_decoders(pixels: tuple[str, ...], max_side: int | None) -> dict[str, Image]:
    decoders = {}
    for text in pixels:
        name, mode = (text[:-2], text[-1]) if text.endswith((":L", ":P")) else (text.removesuffix(":RGB"), "RGB")
        decoders[name] = Image(mode=mode, max_side=max_side)  # type: ignore[arg-type]
    return decoders


def _warm_pixels(
    cache: Cache, request: OpenRequest, shape: JobShape, decoders: dict[str, Image], only_check: bool
) -> dict[str, int]:
    from tiercache._tools.pixel_warming import warm_pixels  # it loads the codecs

    datasets = [open_dataset(cache, one) for one in ([request] if shape else _each(request))]
    datasets = datasets if shape else [source for data in datasets for source in _unmixed(data)]
    with progress("checking pixels" if only_check else "decoding", None, " samples") as bar:
        parts = [
            warm_pixels(data, (shape or _IN_FILE_ORDER).schedule(data), decoders, only_check, bar.update)
            for data in datasets
        ]
    return {name: sum(getattr(part, name) for part in parts) for name in parts[0]._fields}


def _show(outcome: Outcome, images: dict[str, int], as_json: bool) -> None:
    cached_bytes, fit = outcome.cached_bytes, outcome.fit
    if as_json:
        sizes = {"total_bytes": outcome.total_bytes, "cached_bytes": cached_bytes, "bytes": outcome.absent_bytes}
        rest = {"requests": outcome.requests, "cost_usd": outcome.cost_usd, "capacity_bytes": outcome.capacity_bytes}
        room = {"fits": fit.fits, "advice": None if fit.fits else fit.advice}
        print_json(sizes | rest | room | {"errors": outcome.errors} | images)
        return
    click.echo(f"{format_size(cached_bytes)} of {format_size(outcome.total_bytes)} is cached")
    if images:
        bad = f"; {images['bad_images']:,} more do not decode" if images["bad_images"] else ""
        click.echo(f"{images['cached_images']:,} of {images['images']:,} images have their pixels cached{bad}")
    if outcome.absent_bytes:
        click.echo(
            f"the other {format_size(outcome.absent_bytes)} takes {outcome.requests:,} requests and "
            f"{format_usd(outcome.cost_usd)}; it {'fits' if fit.fits else 'does not fit'} in the cache's "
            f"{format_size(outcome.capacity_bytes)}{' beside what is in use or pinned' * fit.is_crowded}"
            f"{'' if fit.fits else f', but would with {fit.advice}'}"
        )


@click.command()
@click.option("--check", is_flag=True, help="Only report, and exit 0 when it is all there.")
@click.option("--dry-run", is_flag=True, help="Only give the bytes, the dollars and whether it fits.")
@click.option("--best-effort", is_flag=True, help="Fetch what fits and can be read, and exit 0.")
@click.option("--pin", metavar="DURATION", help="Keep it from giving way to other data, such as for 12h.")
@click.option("--bytes", "limit", metavar="SIZE", help="Only the first so many bytes, such as 50GiB.")
@click.option("--pixels", metavar="FIELD[:MODE]", multiple=True, help="Decode this field, for Image(cache=True).")
@click.option("--max-side", type=int, help="As that decoder has it.")
@json_option
@job_options
@with_dataset
@with_settings
def warm(
    cache: Cache,
    request: OpenRequest | None,
    check: bool,
    dry_run: bool,
    best_effort: bool,
    pin: str | None,
    limit: str | None,
    pixels: tuple[str, ...],
    max_side: int | None,
    as_json: bool,
    **job: Any,
) -> int:
    """Fill the cache: with all of the data, or with what one node of a job will read, in that order.

    It can be interrupted and run again. It exits 1 when some of the data fails, or, before fetching any, when it does
    not fit.
    """
    request, shape = required(request), JobShape(**{field.name: job[field.name] for field in fields(JobShape)})
    pin_seconds, limit_bytes = parse_duration(pin) if pin else 0.0, parse_size(limit) if limit else None
    if pin_seconds > _MAX_PIN_DAYS * 86400:
        raise ConfigError(f"--pin {pin} is too long: the limit is {_MAX_PIN_DAYS}d")
    if max_side is not None and not pixels:
        raise click.UsageError("--max-side needs --pixels")
    if pixels and (limit or dry_run):
        raise click.UsageError("--pixels goes with neither --bytes nor --dry-run: use --steps, or --check")
    decoders, client = _image_decoders(pixels, max_side), cache.client
    client.require_daemon()
    missing: list[StoreError] = []
    opened: list[Dataset] = []
    # Any other warm must know the whole before it fetches: to refuse what does not fit, or to choose a part.
    early_folders = _whole_folders(request) if best_effort and not (check or dry_run or shape or limit) else []
    with client.warmer(list(map(signatures.hidden, request.urls)), check or dry_run, early_folders) as warmer:
        work = _work(cache, replace(request, may_scan=not (check or dry_run)), shape, limit_bytes, missing, opened)
        outcome = warmer.run(work, pin_seconds, best_effort, warming.derived_share(work, opened))
        lacks_room = not (check or dry_run or outcome.errors) and outcome.absent_bytes
        outcome.errors = list(dict.fromkeys(signatures.hidden(str(error)) for error in (*missing, *outcome.errors)))
        is_whole = not (missing or outcome.absent_bytes)
        images = _warm_pixels(cache, request, shape, decoders, check) if decoders and is_whole else {}
        lacks_pixels = bool(images) and images["cached_images"] < images["images"]
        warmer.end(outcome, best_effort, _NO_ROOM_FOR_PIXELS if lacks_pixels else "")
    if work or as_json or not missing:
        _show(outcome, images, as_json)
    for error in outcome.errors[:_SHOWN_ERRORS]:
        click.echo(f"tiercache: {error}", err=True)
    if len(outcome.errors) > _SHOWN_ERRORS:
        click.echo(f"tiercache: and {len(outcome.errors) - _SHOWN_ERRORS} more errors", err=True)
    if best_effort and not check:
        return 0
    if lacks_room:
        less = "" if outcome.fit.fits else ". Or warm less with --steps or --bytes, or pass --best-effort"
        click.echo(f"tiercache: {outcome.no_room}{less}", err=True)
    if lacks_pixels and not check:
        click.echo(f"tiercache: {_NO_ROOM_FOR_PIXELS}", err=True)
    if lacks_pixels or (images and not images["images"]):
        return 1
    return 1 if missing or (outcome.absent_bytes and not dry_run) else 0
