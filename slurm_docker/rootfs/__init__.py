"""From an image to a container's mounted root, and what is fitted into that. All of it runs as the user.

May import: images, plan, launcher, wire, common.
"""
