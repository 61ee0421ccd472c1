"""The public attention functions. Each checks its arguments and hands a `Call` to dispatch."""
