"""Copies that reorder a tensor's dimensions."""
