"""How a supernet is trained, and an architecture chosen with it."""
