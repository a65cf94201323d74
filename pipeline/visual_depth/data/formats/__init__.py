"""One reader per dataset format. `sources` lists them."""
