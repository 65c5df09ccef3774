"""The node's images as each user sees them: names, pulls, loads, builds and eviction.

May import: runtime, privileged, store, plan, wire, common.
"""
