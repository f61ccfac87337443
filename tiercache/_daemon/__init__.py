"""The engine behind a socket, in its own process or in the client's."""
