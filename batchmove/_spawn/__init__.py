"""Pickling for other processes: lambdas, local classes and legacy objects."""
