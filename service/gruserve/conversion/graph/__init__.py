"""The canonical form: a small layer graph, and what is known of its tensors."""
