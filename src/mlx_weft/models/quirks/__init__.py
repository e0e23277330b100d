"""Corrections to mlx-vlm, where it does not compute what a family's makers do."""
