"""Accuracy on a data set, by the authors' protocol."""
