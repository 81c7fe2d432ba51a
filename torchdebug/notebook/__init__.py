"""The IPython extension: its magics, cell rewriting and widgets."""
