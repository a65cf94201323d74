"""One module per rule of the workflow: read, call the engine or a measure, write."""
