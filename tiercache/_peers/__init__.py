"""Reading from other nodes: who they are, which of them owns a block, and the connections to them."""
