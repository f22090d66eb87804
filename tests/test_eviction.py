"""The learned eviction on made-up traffic, with LRU as the control; and quotas."""

from itertools import pairwise

import numpy as np
import pytest

from bench.traffic import Call, Model, Player, Sglang, Vllm, Workload, then
from kvstore import Space
from kvstore._native import lib
from kvstore.keys import Keys
from kvstore.pool import eviction, index

from .support import chain
from .test_pool import SHARD, SMALL, rig  # noqa: F401

# ruff: noqa: F811
OTHER = Space("other", "all", 64)


def rounds(sessions=20, seconds=500, pause=40, pages=24, grow=0):
    """Each session returns after the same pause, by when LRU has just evicted it."""
    return [
        Call(time, np.arange(pages + turn * grow), 1000 * each, "", 100, 1.0, np.arange(0))
        for time, each, turn in sorted(
            (turn * pause + each * pause / sessions, each, turn)
            for each in range(sessions)
            for turn in range(seconds // pause)
        )
    ]


def coins(ending="stop", going_on="tool", seconds=600):
    """After each turn half of the sessions end, which only the reason tells."""
    random, calls = np.random.default_rng(0), []
    for each, time in enumerate(np.arange(0, seconds, 2.0)):
        turns = random.geometric(0.5)
        for turn in range(turns):
            reason = going_on if turn < turns - 1 else ending
            pages = np.arange(16 + turn)
            calls.append(Call(time + 30 * turn, pages, 100 * each, reason, 100))
    return sorted(calls, key=lambda call: call.time)


def waste(work, pages, *args, engine=Player, **options):
    """The share of an endless cache's hits that were missed."""
    player = engine(work, pages, *args, **options)
    missed = work.avoidable(player.play()) / work.avoidable(0)
    player.pool.check()
    return missed


def test_it_learns_from_ghosts_where_lru_never_hits():
    work = Workload(rounds(), start=300)
    assert waste(work, 240, "lru") == 1 and waste(work, 240) < 0.65


def test_hints_tell_which_sessions_have_ended():
    work = Workload(coins(), 400, 600)
    assert waste(work, 340, hints=True) < 0.5 * min(waste(work, 340), waste(work, 340, "lru"))


def test_it_starts_afresh_when_the_workload_changes(monkeypatch):
    work = Workload(then(coins(), 600, coins("tool", "stop")), 1000, 1200)
    afresh = waste(work, 340, hints=True)
    monkeypatch.setattr(eviction, "DOUBT", np.inf)
    assert afresh < 0.5 * waste(work, 340, hints=True)


@pytest.mark.parametrize(
    ("engine", "model"),
    [(Vllm, Model(shards=2)), (Vllm, Model(split=2)), (Sglang, Model()), (Sglang, Model(window=4))],
)
def test_it_learns_from_the_calls_of_engines_with_a_shared_prompt(engine, model):
    work = Workload(rounds(grow=1), start=300, shared=8)
    lru, ours = (waste(work, 380, each, engine=engine, model=model) for each in ("lru", "density"))
    assert ours < 0.85 * lru


def test_a_pool_with_mamba_states_is_lru():
    work, model = Workload(rounds(grow=1), start=300), Model(window=1)
    assert waste(work, 300, model=model) == waste(work, 300, "lru", model=model) > 0


def test_it_goes_on_learning_as_the_ring_and_its_numbers_wrap(monkeypatch):
    class Old(Player):
        def request(self, number, *args):
            if not number:
                self.pool.history.native.first = self.pool.history.native.last = 2**32 - 100
            return super().request(number, *args)

    monkeypatch.setattr(eviction, "VISITS", 32)
    assert waste(Workload(rounds(), start=300), 240, engine=Old) < 0.65


def test_the_ranks_of_many_leaves_are_renewed_in_steps(rig, monkeypatch):
    monkeypatch.setattr(index, "RERANK_LEAVES", 4)
    rig = rig(64 * 16, eviction="density")
    for each in range(16):
        rig.store(SMALL, chain(each, 1))
    rig.pool.history.native.average = (np.arange(lib.KV_AGES) + 1.0).tolist()
    for _ in range(40):
        rig.pool.index.evict(0)
    rig.pool.room.free(rig.pool.index.evict(64))
    assert [rig.has(SMALL, chain(each, 1)) for each in range(16)] == [[True]] * 15 + [[False]]


def treasured(rig, free):
    """A pool whose old pages are worth ten times those of a running request."""
    rig = rig(64 * (12 + free), eviction="density")
    rig.store(SMALL, chain("old", 12))
    rig.pool.history.native.average = [1.0] * 5 + [10.0] * (lib.KV_AGES - 5)
    rig.now += 200
    return rig


def test_a_store_displaces_no_better_pages_unless_a_tier_needs_it(rig):
    rig, keys = treasured(rig, free=2), chain("new", 4)
    assert rig.store(SMALL, keys) == 2 and all(rig.has(SMALL, chain("old", 12)))
    rig.pool.choosy, rig.now = False, rig.now + eviction.VERDICT_S
    assert rig.store(SMALL, keys) == 4


@pytest.mark.parametrize("free", [0, 2, 4])
def test_all_ranks_get_room_for_the_same_keys(rig, free):
    rig, keys = treasured(rig, free), chain("new", 4)
    commits = [rig.reserve(space, keys)[0] for space in (SMALL, SHARD)]
    assert [commit() for commit in commits] == [free, free]


def test_what_follows_a_declined_page_is_declined_for_a_while(rig):
    rig, keys = treasured(rig, free=0), chain("new", 6)
    assert rig.store(SMALL, keys[:2]) == 0
    rig.pool.history.native.average = [0.0] * lib.KV_AGES
    assert rig.store(SMALL, keys[1:4], 1) == rig.store(SMALL, keys[3:], 1) == 0
    rig.now += eviction.VERDICT_S
    assert rig.store(SMALL, keys) == 6


def test_a_declined_store_gets_room_that_has_come_free(rig):
    rig, keys = treasured(rig, free=0), chain("new", 4)
    assert rig.store(SMALL, keys) == 0
    rig.pool.flush()
    assert rig.store(SMALL, keys) == 4


def test_a_hybrid_models_store_is_not_declined(rig):
    rig, keys = treasured(rig, free=0), chain("new", 4)
    assert rig.store(Space("m", "state", 64, window=1), keys[-1:]) == 1
    assert rig.store(SMALL, keys) == 4


@pytest.mark.parametrize(("grown", "kept"), [(1, True), (4, False)])
def test_window_pages_stay_while_later_turns_may_need_them(rig, grown, kept):
    """Behind HBM no lookup names them. Their own visit is spent, and so worth nothing here."""
    rig, keys, window = rig(64 * 32, eviction="density"), chain("a", 12), Space("m", "w", 64, 1, 4)
    history, ends = rig.pool.history, [0, 4, 4 + grown, 4 + 2 * grown]
    history._states[:] = lib.KV_RANKED
    history._worth.reshape(*eviction.FEATURES, -1)[:, :, :, 0] = 1
    for start, stop in pairwise(ends):
        rig.pool.match([SMALL, window], Keys.pack(keys[start:stop]), rig.tick())
        rig.store(SMALL, keys[max(start - 1, 0) : stop], int(start > 0))
        rig.store(window, keys[start:stop])
    rig.store(OTHER, chain("b", 1))
    leaves = rig.pool.index._leaves[0][: rig.pool.index._heaps[0].count]
    pages = rig.pool.index.find(rig.pool.spaces.number(window), Keys.pack(keys[:4]))
    assert leaves["worth"][np.isin(leaves["page"], pages)].tolist() == [kept] * 4


def test_a_namespace_at_its_quota_evicts_its_own_pages(rig):
    rig = rig(64 * 16, quotas={"m": 64 * 6})
    rig.store(OTHER, chain("older", 4))
    assert [rig.store(SMALL, chain(name, 4)) for name in "ab"] == [4, 4]
    assert rig.has(SMALL, chain("a", 4)) == [True, True, False, False]
    assert rig.store(SHARD, chain("c", 20)) == 6
    assert all(rig.has(OTHER, chain("older", 4))) and not any(rig.has(SMALL, chain("b", 4)))


def test_leased_pages_count_against_a_quota(rig):
    rig = rig(64 * 16, quotas={"m*": 64 * 6})
    rig.store(SMALL, chain("a", 4))
    rig.lease(SMALL, chain("a", 4))
    assert rig.store(Space("m2", "all", 64), chain("b", 4)) == 2


def test_a_smaller_quota_applies_from_the_first_store_after_a_restart(rig):
    rig = rig(64 * 16, eviction="density")
    rig.store(OTHER, chain("older", 4))
    rig.store(SMALL, chain("a", 10))
    rig.quotas = {"m": 64 * 5}
    rig.restart()
    assert all(rig.has(SMALL, chain("a", 10))) and rig.store(SMALL, chain("b", 2)) == 2
    assert sum(rig.has(SMALL, chain("a", 10))) == 3 and all(rig.has(OTHER, chain("older", 4)))
