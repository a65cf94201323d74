"""The paper's experiments, one file each with its requests, tables and figure, and what is concluded from them."""
