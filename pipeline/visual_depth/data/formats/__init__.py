"""Holds one reader for each dataset format. The module `sources` lists them."""
