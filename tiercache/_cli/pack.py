"""Turning small files into shards."""

import click

from tiercache._base.units import format_size, parse_size
from tiercache._cli.options import classes_option, names_in, split_option, with_settings
from tiercache._client.cache import Cache
from tiercache._client.finding import local_path
from tiercache._tools.packing import packer

_SHARD_SIZE = "256MiB"


@click.command()
@click.argument("source")
@click.argument("destination", metavar="[DEST]", required=False)
@click.option("-o", "--output", metavar="DEST", help="A local folder, or a prefix in the store.")
@click.option(
    "--format",
    type=click.Choice(["auto", "files", "imagefolder"]),
    default="auto",
    help="imagefolder adds each label as .cls; files makes one sample of the files that share a stem.",
)
@split_option
@classes_option
@click.option("--shard-size", metavar="SIZE", help=f"The most bytes in a shard; {_SHARD_SIZE} if no limit is given.")
@click.option("--samples-per-shard", type=click.IntRange(min=1), help="The most samples in a shard.")
@click.option("--shuffle/--no-shuffle", default=True, help="Mix the samples (the default), or keep the keys' order.")
@click.option("--seed", type=int, default=0, show_default=True, help="Decides the shuffled order.")
@with_settings
def pack(
    cache: Cache,
    source: str,
    destination: str | None,
    output: str | None,
    format: str,
    split: str | None,
    classes: tuple[str, ...],
    shard_size: str | None,
    samples_per_shard: int | None,
    shuffle: bool,
    seed: int,
) -> None:
    """Turn a prefix of small files into WebDataset shards with a manifest. The source is only read.

    Run again after an interruption, it writes only the shards that are left.
    """
    if not (url := destination or output) or (destination and output):
        raise click.UsageError("name one destination, such as -o s3://bucket/shards/")
    if shard_size is None and samples_per_shard is None:
        shard_size = _SHARD_SIZE
    if (size_bytes := None if shard_size is None else parse_size(shard_size)) == 0:
        raise click.UsageError(f"--shard-size cannot be 0: write it like {_SHARD_SIZE}")
    options = packer.Options(format, size_bytes, samples_per_shard, seed if shuffle else None)
    packed = packer.pack(cache, source, url, options, split, names_in(classes))
    if packed.left_out:
        click.echo(
            f"tiercache: left out {packed.left_out:,} files that are not images in class folders: "
            "--format files packs them all",
            err=True,
        )
    click.echo(
        f"packed {packed.samples:,} samples of {packed.format} into {packed.shards:,} shards "
        f"({format_size(packed.size_bytes)}), {packed.written:,} of them written now\n"
        f"manifest: {local_path(packed.manifest) or packed.manifest}"
    )
