"""Explaining an error afterwards, from its traceback and the autograd graph."""
