"""The shipped kernels' tile sizes, for each family of chips."""
