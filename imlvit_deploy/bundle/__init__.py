"""The folder that export writes and the runtime reads. Nothing here needs torch."""
