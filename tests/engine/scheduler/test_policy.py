"""The scheduler's policy, without a model."""

from collections import Counter

import pytest

from moe_engine.protocol import Owner
from moe_engine.scheduler import policy
from moe_engine.scheduler.policy import Resident, Waiter, overdue, take_turns, victims


def owner(name):
    """From "KEY/SESSION"."""
    scope, session = name.split("/")
    return Owner(scope=scope, session=session)


def giving_way(waiter, residents, preempted=False, backlog=0, decoded=5, resumed=0):
    standing = [Resident(owner(name), decoded, resumed) for name in residents]
    return [residents[i] for i in victims(Waiter(owner(waiter), 9, preempted), standing, backlog)]


def test_steps_are_shared_between_keys_and_leave_nobody_out():
    line = [owner(f"a/{n}") for n in range(7)] + [owner("b/0")]
    steps = Counter()
    for _ in range(70):
        chosen = [line[i] for i in take_turns(line)]
        line = [each for each in line if each not in chosen] + chosen
        steps.update(chosen)
    assert steps.pop(owner("b/0")) == 70
    assert set(steps.values()) == {30}


def test_a_session_that_is_being_served_waits_longer():
    running = [owner("a/1")]
    waiters = [Waiter(owner(name), 3, False) for name in ("a/1", "a/2", "b/1")]
    assert overdue(waiters, running) == [2, 1]
    assert overdue([Waiter(owner("a/1"), 31, False), Waiter(owner("b/1"), 1, False)], running) == [
        0
    ]


def test_the_key_with_the_most_gives_way_first_even_during_prefill():
    assert giving_way("c/1", ["a/1", "b/1", "b/2", "b/3"], decoded=0) == ["b/1", "b/2"]


def test_a_key_takes_nothing_from_one_that_has_no_more():
    assert giving_way("a/2", ["a/1", "b/1"]) == ["a/1", "b/1"]
    assert giving_way("a/2", ["a/1", "b/1"], backlog=4) == []


def test_equals_swap_only_after_a_turn_that_was_worth_its_cost():
    assert giving_way("b/1", ["a/1"], decoded=1) == []
    assert giving_way("b/1", ["a/1"], decoded=3) == ["a/1"]
    assert giving_way("b/1", ["a/1"], decoded=3, resumed=20) == []
    assert giving_way("b/1", ["a/1"], decoded=3, preempted=True) == []
    assert giving_way("b/1", ["a/1"], decoded=31, preempted=True) == ["a/1"]


def test_a_request_fits_to_the_byte_and_may_always_try_alone():
    assert policy.fits(40, [30, 30], room=100)
    assert not policy.fits(41, [30, 30], room=100)
    assert policy.fits(500, [], room=100)


def test_no_more_are_preempted_than_the_newcomer_needs():
    held = [50, 20, 30]
    assert policy.enough_to_fit(10, held, [1, 2], room=110) == []
    assert policy.enough_to_fit(20, held, [1, 2], room=100) == [1]
    assert policy.enough_to_fit(21, held, [1, 2], room=100) == [1, 2]
    assert policy.enough_to_fit(51, held, [1, 2], room=100) is None


def test_a_newcomer_needs_a_place_as_well_as_memory():
    held = [1] * policy.MAX_RESIDENT
    assert policy.enough_to_fit(1, held, [5, 2], room=100) == [5]
    assert policy.enough_to_fit(1, held, [], room=100) is None


def test_a_short_prompt_goes_through_decode_steps_unless_it_is_scored():
    assert not policy.needs_prefill(24, by_decode=24, scoring=False)
    assert policy.needs_prefill(25, by_decode=24, scoring=False)
    assert policy.needs_prefill(2, by_decode=24, scoring=True)
    assert not policy.needs_prefill(1, by_decode=0, scoring=False)
    assert not policy.needs_prefill(1, by_decode=24, scoring=True)


def test_prefill_waits_only_while_others_decode_on_credit():
    assert not policy.prefill_is_next(prefilling=1, decoding=1, starting=0, decode_credit=0.1)
    assert policy.prefill_is_next(prefilling=1, decoding=1, starting=0, decode_credit=0)
    assert policy.prefill_is_next(prefilling=1, decoding=0, starting=0, decode_credit=0.1)
    assert not policy.prefill_is_next(prefilling=0, decoding=1, starting=0, decode_credit=-1)


def test_a_first_token_may_overdraw_the_credit_but_not_for_ever():
    assert not policy.prefill_is_next(prefilling=1, decoding=1, starting=1, decode_credit=-0.5)
    assert policy.prefill_is_next(prefilling=1, decoding=1, starting=1, decode_credit=-1)


def test_every_request_gets_a_row_and_short_prompts_the_rest():
    assert policy.share_rows([1, 1], rows=8) == [1, 1]
    assert policy.share_rows([3, 20, 20, 1], rows=8) == [3, 3, 1, 1]


def test_snapshots_are_taken_ahead_apart_and_inside_the_prompt():
    asked = [200, 131, 116, 115, 132, 50]
    assert policy.snapshot_positions(asked, done=100, prompt_tokens=200, cut=1) == [116, 132]


def test_snapshots_inside_a_prefill_move_back_to_where_it_may_be_cut():
    asked = [115, 131, 147, 199, 200]
    assert policy.snapshot_positions(asked, done=100, prompt_tokens=200, cut=16) == [116, 132, 199]


@pytest.mark.parametrize(("step_seconds", "share"), [(0.01, 0.2), (0.07, 0.2), (0.5, 1.25)])
def test_pauses_take_their_share_whatever_a_step_takes_but_always_one_step(step_seconds, share):
    credit, steps = 0.0, 0
    for _ in range(100):
        credit = policy.decode_credit(0.4, credit)
        while not policy.prefill_is_next(1, 1, 0, credit):
            credit -= step_seconds
            steps += 1
    assert steps * step_seconds / (100 * 0.4) == pytest.approx(share, rel=0.02)
