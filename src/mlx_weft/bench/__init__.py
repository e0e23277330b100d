"""`weft bench`: the same work for several OpenAI-compatible servers, side by side."""
