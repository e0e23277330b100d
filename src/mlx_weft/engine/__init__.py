"""Tokens in, tokens out: the scheduler, the step loop, the caches and sampling."""
