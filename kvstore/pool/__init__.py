"""The pool as plain data: no sockets, no tensors, and the time is an argument."""
