"""The built-in libraries: a folder or a file for each, which is imported only after its library."""
