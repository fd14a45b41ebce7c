"""From one value for each setting to a checked job, with its names and its params."""
