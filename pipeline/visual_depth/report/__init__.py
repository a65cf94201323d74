"""The one-file HTML report: a module prepares each part, and `page.render` sets them in the template."""
