import shutil

from lab.settings import CHECKOUT


def test_parsers_under_the_sanitizers(user):
    for path in [*(CHECKOUT / "slurm_docker/launcher").glob("*.[ch]"), CHECKOUT / "tests/cluster/programs/fuzz.c"]:
        shutil.copy(path, user.files)
    flags = "-D_GNU_SOURCE -g -O1 -Wall -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
    rounds, *accepted = map(int, user.out(f"gcc {flags} fuzz.c spec.c wire.c -o fuzz && ./fuzz").split())
    # Both outcomes must be common, or the mutations test little.
    assert all(rounds / 20 < count < rounds * 0.9 for count in accepted)
