"""`grad`, `custom_gradient` and higher derivatives."""
