"""Choose between the prefill and decode kernels, pick their tiles, and launch them."""
