"""The one table reader, for corpora, conversations and labelled tasks. `reader` is the way in."""
