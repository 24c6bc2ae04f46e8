"""Differentiable ops that no schema describes: reshaping, indexing, joining and matrix products."""
