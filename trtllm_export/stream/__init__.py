"""Carry out a plan: in blocks that fit the CPU's cache, on a few threads, into files that appear whole."""
