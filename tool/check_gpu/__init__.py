"""Checks opkiln on a GPU, from a bare checkout: `python tool/check_gpu FOLDER`. See docs/cuda.md."""
