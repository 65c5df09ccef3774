"""The node's GPUs and their driver.

May import: plan, wire, common.
"""
