"""Holds the building blocks of figures. A stage describes a `Sheet` from its tables, and `render.save` draws it."""
