"""Optimisers on arrays."""
