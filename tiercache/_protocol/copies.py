"""The folder of a local copy, which the daemon makes and deletes, and clients fill.

A client that checks or writes the files holds an exclusive `flock` on the folder itself.
"""

OWNER = ".owner"
"""Has the copy's URL. Each client holds a shared `flock` on it for as long as it uses the copy."""
WHOLE = ".whole"
"""Exists once every file has been written. Only such a copy is kept."""
BEAT = ".beat"
"""The client that has the folder's lock touches this once a second, to show that it is not frozen."""
FILES = "files"
"""The folder that has the copied file or folder, under its own name."""
