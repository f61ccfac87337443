"""The kinds of `SampleError`, which decide what the loader advises and what `on_error="skip"` may leave out.

A `SampleError` of none of these kinds means damage. Skipping is advice for that alone.
"""

from tiercache.errors import SampleError


class UnrecognisedError(SampleError):
    """The bytes are of no known format. That is damage where other samples load, and otherwise the wrong decoder."""


class MisfitError(SampleError):
    """The sample is sound, but does not fit the loader's arguments. Only a rare one may be left out."""


class RecipeError(SampleError):
    """The loader's arguments would give wrong samples. It is never skipped."""


class UserCodeError(SampleError):
    """Stands for an error of the user's own code, whose cause is not known."""
