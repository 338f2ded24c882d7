"""One module for each family of layers, with all that is known of it."""
