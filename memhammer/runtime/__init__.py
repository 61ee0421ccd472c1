"""Check arguments and launch. Nothing here needs TVM or the compiler."""
