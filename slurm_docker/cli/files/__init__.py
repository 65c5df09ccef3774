"""Copying files into and out of a container, and making an image of one."""
