"""What a model is asked: samples read from each dataset format, their prompts and their answers."""
