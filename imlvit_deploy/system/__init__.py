"""Plumbing that knows nothing of the model: files, threads and the environment."""
