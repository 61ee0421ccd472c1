"""The backward pass: row statistics, then the gradient of q, then those of k and v."""
