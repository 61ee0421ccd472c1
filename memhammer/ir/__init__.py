"""TensorIR as plain Python objects, shared by every package that reads or writes a program.

Only `read` and `write` touch TVM.
"""
