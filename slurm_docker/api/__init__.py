"""Containers as Docker describes them.

May import: plan, wire, common.
"""
