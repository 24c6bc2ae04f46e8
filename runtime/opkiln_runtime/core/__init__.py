"""Checks a call, compiles and caches its kernels, and launches them."""
