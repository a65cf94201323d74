"""From scores to decisions: the recommended cut and the paper's claims. Frames in, rows out."""
