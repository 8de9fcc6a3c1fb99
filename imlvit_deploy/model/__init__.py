"""IML-ViT itself: its configuration, the reference model and the deploy model."""
