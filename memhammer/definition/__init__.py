"""From an author's function to a program: names, keys, tiles, and PyTorch operators."""
