"""Attention. A call goes from `entry_points` through `dispatch` to one of the `programs`."""
