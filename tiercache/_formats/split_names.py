"""What the name of a folder or a file says: which split it belongs to, and whether it could be a class. No I/O."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_SPELLINGS = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "dev",
    "eval": "eval",
    "evaluation": "eval",
    "test": "test",
    "testing": "test",
}
_WORD = "|".join(sorted(_SPELLINGS, key=len, reverse=True))
# A word ends where the letters do, or where their case changes, as in `trainA` and `myTestSet`.
_SPLIT_WORD = re.compile(
    rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:({_WORD})(?:set|data)?)(?![a-z])(?<![A-Z](?=[A-Z]))"
)
_UNLABELLED = re.compile(r"(unlabell?ed|unsupervised|extra)[-_ ]?\d*")
_HUB_FILE = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_FILLER = r"(?:[-_ ]?(?i:set|data|dataset|split))?"
_PLAIN_FOLDER = re.compile(rf"(?i:{_WORD}){_FILLER}[-_ \d]*")
_PLAIN_END_OF_FILE = re.compile(rf"{_FILLER}(?:[-_ ]*\d|\.|$)")

_PICTURES = "jpegimages|images?|imgs?"
_CONTENTS = (
    f"{_PICTURES}|masks?|labels?|annotations?|annots?|anns?|segmentations?(?:class|object)?|segs?|semantic|instances?"
    "|panoptic|trimaps?|mattes?|alpha|ground|truths?|gt(?:fine|coarse)?|(?:left|right)img8bit|targets?|inputs?|outputs?"
    "|depths?|disparity|rgb|frames?|thumbnails?|maps?|hr|lr|data|set|aug|photos?|pictures?|pics|originals?"
)
_CONTENTS_NAME = re.compile(rf"[\W\d_]*(?:(?:{_CONTENTS}|{_WORD}|unlabell?ed|unsupervised)[\W\d_]*)+", re.I)
_PICTURES_WORD = re.compile(_PICTURES, re.I)
_INPUTS = re.compile(rf" (?:{_PICTURES}|inputs?|scans|slices|frames|raw|rgb|png|jpe?g|tiff?) ")
_TARGETS = re.compile(r" (masks|labels|annotations|segmentations?|trimaps|ground ?truths?|gt) ")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_FEW_FOLDERS = 4


class SplitName(NamedTuple):
    """`name` is what the user passes, such as `val2017`, and `kind` is its split word in one spelling, such as `val`.

    The kind is None for a name with no split word. A name `is_plain` if only numbers or a word such as `set` follow
    the split word, so that it is unlikely to be a class or a topic, as `test_tube` is.
    """

    name: str
    kind: str | None = None
    is_plain: bool = False


def kind_of(word: str) -> str | None:
    return _SPELLINGS.get(word.lower())


def may_have_word(text: str) -> bool:
    """Rule out quickly that a text has a split word. True does not mean that it has one."""
    text = text.lower()
    return any(stem in text for stem in ("train", "val", "dev", "test", "unlabel", "unsupervised", "extra"))


def of_folder(folder: str) -> SplitName:
    """The split of a folder such as `train`, `val2017`, `seg_test` or `split=train`."""
    name = folder.rpartition("=")[2]
    if match := _UNLABELLED.fullmatch(name.lower()):
        return SplitName(name, match[1], True)
    words = _SPLIT_WORD.findall(name)
    if len({kind_of(word) for word in words}) != 1:  # `train_test_split/` holds splits, but is none
        return SplitName(name)
    return SplitName(name, kind_of(words[0]), bool(_PLAIN_FOLDER.fullmatch(name)))


def of_file(file: str) -> tuple[SplitName, slice]:
    """The split of a file such as `train.bin` or `c4-validation.00000.json.gz`, and where its split word is."""
    hub, words = _HUB_FILE.match(file), list(_SPLIT_WORD.finditer(file))
    if not words:
        name = hub[1] if hub else file.partition(".")[0]
        return of_folder(name) if hub else SplitName(name), slice(0, 0)
    word = words[-1]
    name = hub[1] if hub and word.end() <= hub.end(1) else word[1]
    return SplitName(name, kind_of(word[1]), bool(_PLAIN_END_OF_FILE.match(file, word.end()))), slice(*word.span())


def without_word(name: str) -> str:
    return _SPLIT_WORD.sub("", name)


def names_pictures(folder: str) -> bool:
    return _PICTURES_WORD.search(folder) is not None


def names_contents(folder: str) -> bool:
    """Whether a folder's name says what kind of files it has, as `masks` and `train_images` do, and names no class."""
    return len(folder) < 40 and _CONTENTS_NAME.fullmatch(folder) is not None


def are_inputs_and_targets(folders: Sequence[str]) -> bool:
    """Say whether a few folders hold images and their masks, as `PNGImages` and `PedMasks` do.

    Classes such as `images_with_masks` and `images_without_masks` share the word, so they do not count.
    """
    names = [f" {' '.join(_WORDS.findall(folder)).lower()} " for folder in folders]
    targets = [found[1].removesuffix("s") for name in names if (found := _TARGETS.search(name))]
    others = [name for name in names if not any(target in name for target in targets)]
    return bool(targets) and len(names) <= _FEW_FOLDERS and any(map(_INPUTS.search, others))
