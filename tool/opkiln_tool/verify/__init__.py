"""Holds compiled kernels to their formulas in high precision.

subjects (what to check) -> samples (where) -> points, batches (run, and judge against reference) -> report
"""
