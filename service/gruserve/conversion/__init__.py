"""From a checkpoint to a checked bundle. Serving imports none of it."""
