"""The only code that talks to Docker, and the start of a sandbox: a container whose first process is the shim.

May import: plan, shim, wire, common.
"""
