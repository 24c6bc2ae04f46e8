"""Compares compiled kernels with their formulas in high precision.

subjects (what to check) -> samples, batches, loop_calls (where)
-> point_check, batch_check, loop_check (run, and judge) -> report
"""
