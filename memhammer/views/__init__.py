"""Views: sizes and strides over memory that PyTorch or NumPy owns."""

from memhammer.views.view import View, as_view, interpret_memory

__all__ = ["View", "as_view", "interpret_memory"]
