"""Find the kernels that a model needs, and compile them into a bundle."""
