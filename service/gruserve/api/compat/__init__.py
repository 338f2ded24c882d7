"""Other servers' protocols, on top of the same service, keys and limits."""
