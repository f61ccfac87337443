"""`tiercache doctor`: checks of this machine and of a store, each with what to change."""
