"""Turns prompts into completions."""
