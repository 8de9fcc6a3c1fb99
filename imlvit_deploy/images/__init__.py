"""Getting users' pixels to the model, and its probabilities back onto them."""
