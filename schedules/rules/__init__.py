"""Rules that schedule any function of blocks: with default choices, or as a space to search."""
