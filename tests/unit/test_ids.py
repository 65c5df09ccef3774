"""Ranges of ids, and an image's users."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_docker.common.errors import SdockerError
from slurm_docker.plan import accounts, ids
from slurm_docker.wire import config
from slurm_docker.wire.values import Account, Identity

USER = Identity(2001, 3001, (), "ada", "/home/ada")
POOL = config.Ranges(pool_start=10**6, pool_first_uid=1000, pool_users=100, pool_block=10)
PASSWD = "root:x:0:0:root:/root:/bin/sh\r\nbroken\napp:x:999:998::/home/app:/bin/sh\n"


@given(st.integers(0, 70), st.integers(1, 50))
def test_a_map_has_the_caller_once_and_only_the_range_besides(inside, size):
    others = range(100000, 100000 + size)
    lines = ids.maps(inside, 0, USER, ids.IdRange(others, others)).users
    pairs = [(first + step, outside + step) for first, outside, count in lines for step in range(count)]
    assert len({*dict(pairs)}) == len(pairs) and sorted(outside for _, outside in pairs) == [USER.uid, *others]
    assert dict(pairs)[inside] == USER.uid and 0 in dict(pairs)


@given(st.integers(0, 2000), st.integers(0, 2000))
def test_no_two_users_share_an_id_of_the_pool(one, other):
    block = ids.block(one, POOL)
    assert len(block) == (10 if 1000 <= one < 1100 else 0)
    assert all(ids.owner_of_block(each, POOL) == one for each in block)
    assert one == other or not ids.overlap(block, ids.block(other, POOL))


@given(st.text("a1:0\n\r #", max_size=40))
def test_any_subuid_file_gives_ranges_without_root(text):
    assert all(found and 0 not in found for _, found in ids.parse(text))


def test_a_subuid_file_with_comments_and_crlf():
    assert [*ids.parse("# old:1:2\r\nada:100000:5\r\n2002:7:1")] == [
        ("ada", range(100000, 100005)),
        ("2002", range(7, 8)),
    ]


@pytest.mark.parametrize("text", ["pool_start = 5000", "pool_start = 4000000000", "pool_block = 0"])
def test_a_pool_that_cannot_be_is_refused(text):
    with pytest.raises(SdockerError, match="ranges"):
        config.parse(f"[ranges]\n{text}".encode())


@pytest.mark.parametrize(
    ("wanted", "account"),
    [
        ("app", Account(999, 998, "app", "/home/app")),
        ("999:staff", Account(999, 50, "app", "/home/app")),
        ("1234", Account(1234, 0, "1234", "/")),
        ("root:7", Account(0, 7, "root", "/root")),
    ],
)
def test_users_are_found_as_docker_finds_them(wanted, account):
    assert accounts.find(wanted, PASSWD, "staff:x:50:\n") == account


@given(st.text("a0:9\n", max_size=6), st.text("a0:9\n/", max_size=40))
def test_any_passwd_file_gives_an_account_or_a_refusal(wanted, text):
    try:
        assert accounts.find(wanted, text, text).uid >= 0
    except SdockerError as error:
        assert "the image has no" in error.message


@given(st.integers(0, 70), st.sets(st.integers(0, 60) | st.integers(0, 2**32 - 2), max_size=30))
def test_ids_beyond_the_range_take_the_places_of_unused_ones(inside, used):
    others = range(100000, 100050)
    plain = ids.maps(inside, 0, USER, ids.IdRange(others, others))
    lines = ids.with_strays(plain, used, set(), USER).users
    before, after = ({a + n: b + n for a, b, count in each for n in range(count)} for each in (plain.users, lines))
    assert used <= {*after} and sorted(after.values()) == sorted(before.values())
    assert all(after[each] == before[each] for each in {0, inside, *used} & {*before})


def test_too_many_ids_beyond_the_range_give_no_maps():
    plain = ids.maps(0, 0, USER, ids.IdRange(range(100000, 165536), range(100000, 100002)))
    assert ids.with_strays(plain, {*range(10**9, 10**9 + 1000)}, set(), USER)
    assert ids.with_strays(plain, {*range(10**9, 10**9 + 1000, 2)}, set(), USER) is None
    assert ids.with_strays(plain, set(), {1, 7, 8}, USER) is None
