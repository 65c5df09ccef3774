"""Every format that crosses a process or reaches a disk, each with a version.

May import: common.
"""
