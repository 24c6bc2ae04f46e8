"""Compares compiled kernels with their formulas in high precision.

subjects (what to check) -> samples, batches (where) -> point_check, batch_check (run, and judge) -> report
"""
