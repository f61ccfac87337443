"""Documents that are given as ids, with the labels and masks that fine-tuning data has beside them. No I/O."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._formats.tokens.fields import IGNORED, MOST_ID

ID_DTYPE = np.dtype("<i4")
_LOSS_MASKS = ("assistant_masks", "completion_mask")  # as transformers' chat templates and TRL name them


class MisfitError(Exception):
    """A row is no document. The message calls the row "it"."""


def is_labelled(document: Any) -> bool:
    return isinstance(document, Mapping) and any(name in document for name in ("labels", *_LOSS_MASKS))


def _numbers(value: Any, name: str, least: int) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.ndim == 2 and len(array) == 1:  # as a tokenizer gives with `return_tensors`
        array = array[0]
    if array.ndim != 1 or (len(array) and array.dtype.kind not in ("biu" if "mask" in name else "iu")):
        raise MisfitError(f"its {name} must be a list of whole numbers, and not {str(value)[:60]}")
    if len(array) and not least <= array.min() <= array.max() <= MOST_ID:
        raise MisfitError(f"its {name} go from {array.min()} to {array.max()}, which are not all tokens")
    return array


def tokens_of(document: Any, has_labels: bool) -> NDArray[Any]:
    """Return a column of the ids that no attention mask hides, and with `has_labels` a second of their labels."""
    if document is None:
        return np.empty((0, 1 + has_labels), ID_DTYPE)
    if not (isinstance(document, Mapping) and "input_ids" in document):
        raise MisfitError(f"it is {str(document)[:60]}, which is neither ids nor a dict with input_ids")
    ids = _numbers(document["input_ids"], "ids", 0)
    tokens, shown = ids.astype(ID_DTYPE)[:, None].repeat(1 + has_labels, 1), None
    for name in ("labels", *_LOSS_MASKS, "attention_mask"):
        if document.get(name) is None:
            continue
        if len(values := _numbers(document[name], name, IGNORED)) != len(ids):
            raise MisfitError(f"it has {len(ids)} ids, and its {name} has {len(values)}")
        if name == "attention_mask":
            shown = values != 0
        elif not has_labels:
            raise MisfitError(f"it has {name}, and the first rows have none")
        elif name == "labels":
            tokens[:, 1] = values
        else:
            tokens[values == 0, 1] = IGNORED
    return tokens if shown is None else tokens[shown]
