"""The site's policy file, and the audit log."""

import json

from lab import cleanup, nodes, overrides

RUN = "srun sdocker run"


def test_images_and_registries(anyone):
    with overrides.policy(
        '[images]\nallow = ["lab", "node1:5000"]\ndeny = ["lab/debian"]\n[registries]\ndeny = ["node1:5000"]'
    ):
        assert anyone.out(f"{RUN} lab/busybox echo allowed") == "allowed"
        anyone.refused(f"{RUN} index.docker.io/lab/debian true", "policy", "lab/debian")
        anyone.refused(f"{RUN} lab-evil/busybox true", "policy", "it allows: lab")
        anyone.refused(f"{RUN} node1:5000/x true", "the registry node1:5000")
        identifier = nodes.admin("node1", "docker", "images", "--quiet", "lab/debian").strip()
        anyone.refused(f"{RUN} {identifier} true", identifier)
    assert anyone.out(f"{RUN} {identifier} echo allowed") == "allowed"


def test_mounts_variables_and_networks(anyone):
    text = """
        [mounts]
        roots = ["/home"]
        site = [{ source = "/etc/slurm", target = "/site", read_only = true }, { source = "/root" }]
        [environment]
        SITE = "site"
        OTHER = "site"
        [networks]
        allow = ["host"]
    """
    with overrides.policy(text):
        assert (
            anyone.out(f"{RUN} -e OTHER=mine lab/busybox sh -c 'ls /site/gres.conf; echo $SITE $OTHER'")
            == "/site/gres.conf\nsite mine"
        )
        anyone.refused(f"{RUN} -v /etc:/x lab/busybox true", "/etc", "/home")
        anyone.refused(f"ln -s /etc link; {RUN} -v ./link:/x lab/busybox true", "/etc", "/home")
        anyone.refused(f"{RUN} --network bridge lab/busybox true", "bridge")
        done = anyone.run(f"cd /var/tmp; {RUN} lab/busybox pwd")
        assert done.stdout == "/\n" and "warning: /var/tmp is not mounted" in done.stderr
        planned = anyone.out(f"{RUN} --dry-run lab/busybox")
        assert "/etc/slurm at /site" in planned and "a temporary directory at /home" in planned
        assert "/root at /root" not in planned


def test_a_broken_or_writable_policy_refuses_all(user):
    with overrides.policy("[images]\nalow = []"):
        user.refused(f"{RUN} lab/busybox true", "config.toml", "images.alow", "did you mean allow?")
    with overrides.replaced("/etc/sdocker/config.toml", "", mode=0o666):
        user.refused(f"{RUN} lab/busybox true", "only root")
    user.out(f"{RUN} lab/busybox true")


def test_one_audit_line_for_each_container(user):
    done = user.run(
        "srun -n2 --gpus-per-task=1 sdocker run lab/busybox sh -c 'echo $SLURM_JOB_ID $SDOCKER_GPU_UUIDS; "
        "sleep 1; exit 3'"
    )
    ranks = sorted(line.split() for line in done.stdout.splitlines())
    cleanup.settle()
    log = nodes.path("node1", "/var/log/sdocker/audit.log")
    lines = [line for line in map(json.loads, log.read_text().splitlines()) if line["job"] == int(ranks[0][0])]
    image = nodes.admin("node1", "docker", "images", "--quiet", "--no-trunc", "lab/busybox").strip()
    found = sorted((line["gpus"], line["user"], line["image_id"], line["result"]) for line in lines)
    assert found == [([uuid], "user1", image, "exit 3") for _, uuid in ranks]
    assert log.stat().st_mode & 0o077 == 0
