"""The Python functions. They parse keywords and call the same jobs as the command."""
