"""The order in which Apptainer lays a command's variables over each other."""

from ..wire.run import FILE_IMAGE, Description
from .command import DEFAULT_PATH, Command, as_text
from .singularity import completed_path


def variables(command: Command, plan: Description) -> dict[str, str]:
    """Returns those that lie under the user's. The image's win over the task's."""
    # The launcher passes on the descriptor that PMI_FD names, so an image must not choose it.
    image = {name: value for name, value in as_text(plan.image.env).items() if name != "PMI_FD"}
    env = {**command.base_env, "PATH": DEFAULT_PATH, **image, **as_text(plan.site_env)}
    # A SIF file's scripts have had their say on that.
    if not "".join(plan.image.parts).startswith(FILE_IMAGE):
        env["PATH"] = completed_path(env["PATH"])
    return env | {"HOME": plan.identity.home, "PWD": plan.workdir}
