"""`online_softmax`: read a naive program, recognise its softmax, and write the online form."""
