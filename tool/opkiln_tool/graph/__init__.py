"""From formulas to expression graphs, their gradients and the passes that compute them."""
