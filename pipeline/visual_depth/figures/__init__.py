"""What figures are made of. A stage describes a `Sheet` from its tables, and `render.save` draws it."""
