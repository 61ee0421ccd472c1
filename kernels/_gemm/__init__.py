"""GEMM, and convolution as an implicit GEMM. One program serves both."""
