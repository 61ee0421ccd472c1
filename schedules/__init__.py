"""Schedule primitives, recipes, and the tile sizes that suit each architecture."""
