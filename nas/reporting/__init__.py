"""Results as pictures, tables, sentences and files."""
