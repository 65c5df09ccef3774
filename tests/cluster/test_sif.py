"""Apptainer's files: SIF files, directories and data images. Real Apptainer builds and runs them too."""

import shlex
import shutil

import pytest
from lab import build, nodes, overrides

from slurm_docker.images import sif

# `source` and the function need a shell.
ENVIRONMENT = """
export GREETING="hello $(echo there)" OMP_NUM_THREADS=1
export PATH=/tools:$PATH LD_LIBRARY_PATH=/tools/lib
source /.singularity.d/more
"""
RUNSCRIPT = '#!/bin/sh\nprintf "%s|" "$GREETING" "$MORE" "$@"; echo\n'
SHOW = """sh -c 'echo "$GREETING|$MORE|$PLAIN|$PATH"'"""
SHOWN = "hello there|more|plain|/tools:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
ODD = "a 'b' \"c\" $HOME `id` \\n ; #"


def make_tree(user, image="lab/busybox"):
    """Makes the directory `tree`, with scripts as a definition file would leave them."""
    shutil.copy(build.image(image), user.files / "tree.tar")
    user.out("mkdir -p tree/.singularity.d/env; tar -xf tree.tar -C tree --exclude=./dev --no-same-owner")
    user.write("tree/.singularity.d/env/10-docker2singularity.sh", 'export PLAIN="${PLAIN:-"plain"}"\n')
    user.write("tree/.singularity.d/env/90-environment.sh", ENVIRONMENT)
    user.write("tree/.singularity.d/more", "more() { echo more; }; export MORE=$(more)\n")
    user.write("tree/.singularity.d/runscript", RUNSCRIPT, 0o755)


def make_sif(user):
    make_tree(user)
    user.out("mksquashfs tree bio.sif -quiet -no-progress -all-root")
    sif.wrap(user.files / "bio.sif")


def test_a_sif_file_runs_with_its_scripts_wherever_an_image_does(either):
    make_sif(either)
    script = f"""
        cp bio.sif bio:1.0
        sdocker run ./bio:1.0 'a $b' c
        sdocker run --entrypoint '' bio.sif {SHOW}
        srun --container-image=./bio.sif {SHOW}
        sdocker run -e GREETING='$given' bio.sif
        sdocker run --entrypoint '' bio.sif sh -c 'echo $LD_LIBRARY_PATH; env | grep -c ^SDOCKER_[SV] || true'
        sdocker images --quiet 'unnamed*' | wc -l
        sdocker run -u 0 --name work --entrypoint '' bio.sif touch /made
        sdocker commit work committed > /dev/null
        sdocker run docker://committed one
        sdocker run --entrypoint ls committed /made
        sdocker run --entrypoint '' $(sdocker load -i bio.sif | sed 's/.* //') {SHOW}
        sdocker save -o again.sif committed
        sdocker run --entrypoint '' again.sif {SHOW}
        sdocker run --entrypoint '' ./tree {SHOW}
        sdocker run -u 0 --name dir --entrypoint '' ./tree touch /other
        sdocker commit dir of-tree > /dev/null
        sdocker run --entrypoint ls of-tree /other /.singularity.d/more | wc -l
        test ! -e tree/other
    """
    lines = either.job(script, "--gres=gpu:1")
    assert lines[:4] == ["hello there|more|a $b|c|", SHOWN, SHOWN, "$given|more|"]
    assert lines[4].startswith("/tools/lib") and lines[5:7] == ["0", "0"]
    assert lines[7:] == ["hello there|more|one|", "/made", SHOWN, SHOWN, SHOWN, "2"]


def test_files_that_cannot_run_whole_are_refused(user):
    make_sif(user)
    whole = (user.files / "bio.sif").read_bytes()
    user.write("short.sif", whole[:-5000])
    extra = sif.TABLE_OFFSET + 201
    user.write("secret.sif", whole[:extra] + b"\5" + whole[extra + 1 :])
    user.write("other.sif", whole[: extra + 8] + b"11" + whole[extra + 10 :])
    for name, words in {"short.sif": "cut short", "secret.sif": "encrypted", "other.sif": "s390x"}.items():
        user.refused(f"sdocker run --dry-run {name}", name, words)
    assert "encrypted" in user.run("sdocker load -i secret.sif").stderr


@pytest.mark.slow
@pytest.mark.parametrize("image", ["lab/busybox", "lab/debian"])
def test_what_apptainer_builds_runs_here_as_it_does_there(alone, apptainer, image):
    make_tree(alone, image)
    alone.out(f"{apptainer} build bio.sif tree")
    there = alone.job(f"{apptainer} run bio.sif 'a $b' c; {apptainer} exec bio.sif {SHOW}")
    here = alone.job(f"sdocker run bio.sif 'a $b' c; sdocker run --entrypoint '' bio.sif {SHOW}")
    assert here == there and here[1] == SHOWN


@pytest.mark.slow
def test_dockers_settings_stay_text_on_the_way_to_apptainer_and_back(alone, apptainer):
    alone.write("changes", f"ENV ODD={shlex.quote(ODD)}")
    alone.write("show", 'printf "%s|" "$ODD" "$@"; echo')
    script = rf"""
        sdocker run --name work -u 0 lab/busybox cp show /show
        entrypoint='ENTRYPOINT ["sh", "/show", "$1 \"x\""]'
        sdocker commit -c "$(cat changes)" -c "$entrypoint" -c 'CMD ["it'\''s", ""]' work odd > id
        sdocker save -o ours.sif odd
        sdocker commit -c "ENV ODD=\"it's a:b\"" -c "$entrypoint" work plainer > id
        sdocker save -o odd.tar plainer
        {apptainer} build theirs.sif docker-archive:odd.tar > log
        for way in 'sdocker run odd' 'sdocker run ours.sif' '{apptainer} run ours.sif'; do
            $way
            $way '$(id)' 'b c'
        done
        sdocker run theirs.sif 'b c'
        {apptainer} run theirs.sif 'b c'
        {apptainer} sif list ours.sif | grep -c 'Squashfs/\*System'
    """
    *lines, here, there, partitions = alone.job(script)
    assert lines == [f'{ODD}|$1 "x"|it\'s||', f'{ODD}|$1 "x"|$(id)|b c|'] * 3
    # Apptainer 1.4 garbles the other value when it builds.
    assert here == there == """it's a:b|$1 "x"|b c|""" and partitions == "1"


@pytest.mark.slow
def test_an_embedded_overlay_is_refused(alone, apptainer):
    make_sif(alone)
    add = f"{apptainer} sif add --datatype 4 --partfs 2 --parttype 4 --partarch 2 --groupid 1"
    alone.out(f"truncate -s 1M layer; {add} bio.sif layer")
    alone.refused("srun sdocker run bio.sif", "bio.sif", "overlay")


@pytest.mark.slow
def test_another_users_directory_is_copied(user, root):
    make_tree(user)
    nodes.admin("node1", "chown", "-R", "0:0", f"{user.directory}/tree")
    done = user.run("srun sdocker run ./tree a")
    assert done.stdout == "hello there|more|a|\n" and "another user" in done.stderr


@pytest.mark.slow
def test_a_sif_file_is_the_base_of_a_build(user):
    make_sif(user)
    user.write("Dockerfile", "FROM bio\nENV PLAIN=changed\nRUN touch /built\n")
    user.write(".dockerignore", "*\n")
    script = f"sdocker tag bio.sif bio; sdocker build -q -t built . > id; sdocker run --entrypoint '' built {SHOW}"
    assert user.job(script) == [SHOWN.replace("plain", "changed")]


def make_data(user):
    user.out("mkdir -p data/sub; echo a > data/a; echo b > data/sub/b; ln -s /etc data/out")
    user.out("mksquashfs data data.sqsh -quiet -no-progress")


def test_a_squashfs_file_is_a_mount(either):
    make_data(either)
    script = """
        data='--mount type=image,source=data.sqsh,target'
        srun -n2 sdocker run $data=/data lab/busybox cat /data/a
        sdocker run -u 65534 $data=/data,image-src=/sub $data=/b,image-subpath=sub/b lab/busybox cat /data/b /b
        sdocker run $data=/data lab/busybox touch /data/new 2>&1 || true
        sdocker run $data=/data,image-src=/out lab/busybox true 2>&1 | head -1 || true
        sdocker run $data=/data,image-src=/none lab/busybox true 2>&1 | head -1 || true
        sdocker run --mount type=image,source=job,target=/data lab/busybox true 2>&1 | head -1 || true
        pgrep -c -u $UID squashfuse
    """
    *read, written, outside, missing, other, servers = either.job(script, "-n2")
    assert read == ["a", "a", "b", "b"] and "Read-only" in written
    assert "leads out of the image" in outside and "/none" in missing and "no squashfs" in other
    # One for the data, and one for each view of the image.
    assert int(servers) == (3 if either.mode == "site" else 2)


@pytest.mark.slow
def test_a_sif_files_data_partition_is_a_mount(alone, apptainer):
    make_data(alone)
    add = f"{apptainer} sif add --datatype 4 --partfs 1 --parttype 3 --partarch 2"
    alone.out(f"{apptainer} sif new data.sif; {add} data.sif data.sqsh")
    assert alone.out("srun sdocker run --mount type=image,src=data.sif,dst=/data lab/busybox cat /data/a") == "a"


@pytest.mark.slow
def test_the_task_ends_if_the_server_of_its_data_dies(user):
    make_data(user)
    run = "sdocker run --mount type=image,src=data.sqsh,dst=/data lab/busybox"
    job = user.batch(f"""for end in 600 0; do {run} sh -c "cat /data/a; sleep $end"; echo status $?; done""")
    user.wait_for("a\n")
    server = nodes.admin("node1", "pgrep", "--newest", "--uid", user.name, "squashfuse")
    nodes.admin("node1", "kill", "-KILL", server.strip())
    assert "status 137\na\nstatus 0" in user.wait_job(job)


@pytest.mark.slow
def test_a_directory_that_is_written_in_place_gets_only_the_commands_changes(either):
    make_tree(either)
    passwd = either.read("tree/etc/passwd")
    script = """
        eval "$(sdocker as-apptainer)"
        apptainer exec --writable tree sh -c 'id -un; echo export LATE=set > /.singularity.d/env/91-late.sh'
        apptainer exec tree sh -c 'echo $LATE'
    """
    assert either.job(script) == [either.name, "set"]
    assert either.read("tree/etc/passwd") == passwd


@pytest.mark.slow
def test_without_fuse_a_sif_file_and_a_data_image_are_unpacked(user):
    make_sif(user)
    make_data(user)
    run = "sdocker run --mount type=image,src=data.sqsh,dst=/data --entrypoint '' bio.sif"
    with overrides.replaced("/dev/fuse", None):
        assert user.job(f"{run} {SHOW}; {run} cat /data/a") == [SHOWN, "a"]


@pytest.mark.slow
def test_dockers_path_is_completed_after_a_script_that_needs_a_shell(alone, apptainer):
    make_tree(alone)
    alone.write("tree/.singularity.d/env/10-docker2singularity.sh", 'export PATH="/bin:$(echo /own)"\n')
    show = "tree sh -c 'echo $PATH'"
    there, here = alone.job(f"{apptainer} exec {show}; sdocker run --entrypoint '' ./{show}")
    assert here == there == "/tools:/bin:/own:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin"


@pytest.mark.slow
def test_the_driver_leaves_nothing_in_a_directory_that_is_written_in_place(either):
    make_tree(either, "lab/debian")
    either.write(library := "tree/usr/lib/x86_64-linux-gnu/libcuda.so.1", "the user's own")
    script = """
        eval "$(sdocker as-apptainer)"
        rm -f tree/etc/hostname tree/.singularity.d/env/90-environment.sh
        mkdir -p tree/dev tree/.singularity.d/libs tree$HOME
        touch tree/etc/hosts tree/etc/resolv.conf
        files() { find tree -printf '%p %y %l\\n' -type f -printf '%p %s\\n' | sort; }
        files > before
        nvidia-smi -L | grep -o 'GPU-[0-9a-f-]*'
        apptainer exec --writable --nv tree sh -c 'nvidia-smi -L; touch /made' | grep -o 'GPU-[0-9a-f-]*'
        files | diff before - | grep '^[<>]' || true
    """
    outside, inside, *changes = either.job(script, "--gres=gpu:1")
    assert inside == outside and changes == ["> tree/made 0", "> tree/made f "]
    assert either.read(library) == "the user's own"
