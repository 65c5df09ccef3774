"""Errors, units and small tools that know nothing of containers.

May import: nothing.
"""
