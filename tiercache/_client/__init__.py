"""The blocking side of the socket."""
