"""Tables in, pictures out. Each figure's module describes a `Sheet`, and `sheet.save` draws it."""
