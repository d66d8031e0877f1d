"""Loaders, and what stands between a DataLoader and the training loop."""
