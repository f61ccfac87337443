"""The blocking side of the socket. The layers above use it through `client.Client`."""
