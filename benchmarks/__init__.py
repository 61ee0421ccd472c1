"""The workloads and the harness behind `memhammer bench` and `memhammer tune`. Not a public API."""
