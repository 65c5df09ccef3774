"""sdockerd: all that runs as root. It is optional, keeps no state about containers, and can be killed at any time.

server.py forks for each connection. The fork checks the caller (callers.py), and does one thing (requests.py):
it starts a job's keeper (keepers.py), makes a user namespace (namespaces.py, ranges.py), has an image of the node's
Docker converted (images.py, docker.py), or appends to the audit log (audit.py). sweeping.py tidies up after jobs.

From other folders root runs only code that reads messages, the policy, image names, cgroups and /proc. The keeper's
modules are loaded, but are called only after users.py has given up root.

May import: keeper, images, devices, slurm, plan, launcher, wire, common.
"""
