"""The kinds of `SampleError`, which decide what the loader advises and what `on_error="skip"` may leave out.

A `SampleError` of none of these kinds means damage. Only then does the message suggest skipping.
"""

from tiercache.errors import SampleError


class UnrecognisedError(SampleError):
    """The bytes are of no known format. That is damage where other samples load, and otherwise the wrong decoder."""


class MisfitError(SampleError):
    """The sample is sound, but does not fit the loader's arguments. Only a rare one may be left out."""


class RecipeError(SampleError):
    """The loader's arguments would give wrong samples. It is never skipped."""


class UserCodeError(SampleError):
    """The user's own code raised an error, so it is not known whether the sample is damaged."""
