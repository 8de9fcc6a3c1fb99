"""IML-ViT as the paper describes it: the yardstick, with none of the deploy model's rewrites."""
