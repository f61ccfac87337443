"""What a client and the daemon share: messages, their framing, sockets, and reading a segment."""
