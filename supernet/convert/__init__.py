"""Models from and to other libraries' formats, one format to a module."""
