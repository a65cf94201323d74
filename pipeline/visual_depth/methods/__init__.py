"""The ways to spend less on an image.

Torch is imported only inside functions, so the workflow can name them cheaply.
"""
