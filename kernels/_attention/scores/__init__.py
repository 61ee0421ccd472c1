"""Score and mask modifiers: the built-in options, and the user's Python functions."""
