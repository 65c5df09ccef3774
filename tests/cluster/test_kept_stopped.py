"""Docker's commands on a kept container that is not running."""


def test_wait_and_commit_work_and_the_rest_say_why_not(alone):
    lines = alone.job("""
        sdocker run -q --keep --name dev lab/busybox sh -c 'echo precious > /note; exit 3' || echo $?
        sdocker wait dev
        sdocker exec dev true 2> refusals || echo $?
        sdocker cp dev:/note . 2>> refusals || echo $?
        sdocker logs dev 2>> refusals || echo $?
    """)
    assert lines == ["3", "3", "1", "1", "1"]
    assert alone.read("refusals").count("the kept container dev is not running") == 3
    assert "did you mean dev?" in alone.run("sdocker rm dve").stderr
    alone.out("""sdocker commit -c 'CMD ["cat", "/note"]' dev mine && sdocker rm dev && sdocker image prune -f""")
    assert alone.out("srun sdocker run mine") == "precious"
