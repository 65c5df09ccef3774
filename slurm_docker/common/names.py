"""Asks the name service."""

import grp
import pwd


def group(number: int) -> str:
    try:
        return grp.getgrgid(number).gr_name
    except KeyError:
        return f"group{number}"


def user(number: int) -> tuple[str, str]:
    """The name and the home, which is empty for a user that it doesn't know."""
    try:
        entry = pwd.getpwuid(number)
    except KeyError:
        return f"user{number}", ""
    return entry.pw_name, entry.pw_dir or "/"
