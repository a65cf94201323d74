"""One reader per dataset format. `tasks.sources` lists them."""
