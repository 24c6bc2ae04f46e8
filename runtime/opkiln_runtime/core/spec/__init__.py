"""How ops, kernels and buffers are described. It imports nothing else of the runtime."""
