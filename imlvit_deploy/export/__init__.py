"""From the reference model to a bundle: the exact rewrites, and writing them as ONNX."""
