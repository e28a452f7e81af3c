"""The examples' models as a user of PyTorch or JAX would write them. Each `build_model` mirrors that of its example."""
