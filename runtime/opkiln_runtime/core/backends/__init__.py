"""Compiles and runs jobs: on the CPU, or on CUDA."""
