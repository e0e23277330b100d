"""Weft: the inference server for vision-language models on MLX."""
