"""Turns a request, the node's facts and the policy into a plan or a refusal. Nothing here does I/O.

May import: wire, common.
"""
