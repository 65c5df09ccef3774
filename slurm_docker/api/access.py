"""What a program needs to reach the API. This part runs in the user's own task."""

from collections.abc import Mapping

from ..common.itself import SELF
from ..keeper.client import Keeper
from ..slurm.steps import STEP_VARIABLES
from ..wire import operations as op

# The server outlives the step that starts it, and has all of the job's GPUs.
OF_THE_STEP = (*STEP_VARIABLES, "OMPI_", "CUDA_VISIBLE_", "ROCR_VISIBLE_", "HIP_VISIBLE_", "GPU_DEVICE_", "DOCKER_HOST")
OF_THE_JOB = ("SLURM_JOB_", "SLURM_CONF", "SLURM_CLUSTER_NAME")
# These would lead a client elsewhere.
OVERRIDING = ("DOCKER_CONTEXT", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH")
CLIENT_DEFAULTS = {
    # The job's end removes everything anyway.
    "TESTCONTAINERS_RYUK_DISABLED": "true",
    # Clients then build with the plain POST /build, and not in a session with BuildKit.
    "DOCKER_BUILDKIT": "0",
}


def variables(keeper: Keeper, host: Mapping[str, str]) -> dict[str, str]:
    """Has the server started unless it runs. Returns the variables to set for its clients."""
    env = {name: host[name] for name in host if name.startswith(OF_THE_JOB) or not name.startswith(OF_THE_STEP)}
    address = keeper.ask(op.StartApi((*SELF, "api"), env))
    defaults = {name: value for name, value in CLIENT_DEFAULTS.items() if name not in host}
    return {"DOCKER_HOST": f"unix://{address}"} | defaults
