"""The release, in a module of its own so that every package may import it."""

VERSION = "0.2.0"
