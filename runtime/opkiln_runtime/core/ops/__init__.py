"""An op: a list of steps, whose derivative is another op."""
