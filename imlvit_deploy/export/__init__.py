"""From the deploy model to a bundle: tracing it, writing its graphs as ONNX, and checking them."""
