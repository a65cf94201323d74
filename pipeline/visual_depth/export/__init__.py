"""Making a folder that runs one setting of a study."""
