"""Reads each dataset format into samples, with their prompts and their answers."""
