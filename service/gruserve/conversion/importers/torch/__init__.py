"""PyTorch weights, with the architecture that the user gives."""
