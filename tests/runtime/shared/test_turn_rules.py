"""The rules of turns, on a simulated resource."""

from hypothesis import given, settings
from hypothesis import strategies as st

from inferd.runtime.shared.turn_rules import LAPSE, PATIENCE, PATIENCE_JOBS, Seat, next_up

quick = settings(max_examples=25, derandomize=True, deadline=None)
lengths = st.floats(0.005, 0.4)
ranks = st.tuples(st.integers(0, 2), st.integers(-1, 1))
TOP, LOW = (3, 0), (0, 0)


class Resource:
    """Each engine is a rank with the length of its jobs."""

    def __init__(self, engines):
        self.engines, self.seats, self.now = engines, [Seat(pid=1) for _ in engines], 1.0

    def turn(self, wanting):
        """Run one job of these engines, and say whose it was."""
        for at, seat in enumerate(self.seats):
            if at in wanting:
                seat.on_work(self.now, self.engines[at][0], self.seats)
            else:
                seat.on_no_work()
        chosen = next_up(self.seats, self.now)
        at = next(at for at, seat in enumerate(self.seats) if seat is chosen)
        chosen.on_begin(self.now, 1)
        self.now += self.engines[at][1]
        chosen.on_end(self.now)
        return at

    def flood(self, wanting, seconds):
        """Give the time that each engine has had."""
        had, end = [0.0] * len(self.seats), self.now + seconds
        while self.now < end:
            at = self.turn(wanting)
            had[at] += self.engines[at][1]
        return had


@quick
@given(st.lists(st.tuples(ranks, lengths), min_size=1, max_size=5), st.lists(lengths, max_size=30))
def test_the_most_important_waits_for_no_second_job_however_starved_the_others(others, gaps):
    resource, rivals = Resource([(TOP, 0.001), *others]), range(1, len(others) + 1)
    for gap in gaps:
        resource.flood(rivals, gap)
        assert resource.turn([0, *rivals]) == 0


@quick
@given(st.lists(lengths, min_size=2, max_size=5), st.floats(0, 3))
def test_equals_share_the_time_and_an_absence_earns_nothing(jobs, head_start):
    resource = Resource([(LOW, length) for length in jobs])
    resource.flood([0], head_start)
    had = resource.flood(range(len(jobs)), 6)
    assert max(had) - min(had) <= 2 * max(jobs) + PATIENCE


@quick
@given(st.lists(st.tuples(ranks, lengths), min_size=2, max_size=5))
def test_nobody_starves(engines):
    resource, longest = Resource(engines), max(length for _, length in engines)
    served = [resource.now] * len(engines)
    while resource.now < 9:
        served[resource.turn(range(len(engines)))] = resource.now
        for last, (_, length) in zip(served, engines, strict=True):
            patience = max(PATIENCE, PATIENCE_JOBS * length)
            assert resource.now - last <= patience + (2 * len(engines) + 1) * longest


@quick
@given(lengths, lengths)
def test_a_lower_rank_takes_at_most_a_tenth_from_a_flood(high, low):
    had = Resource([(TOP, high), (LOW, low)]).flood([0, 1], 8)
    assert 0 < had[1] <= sum(had) / 10 + low


def test_a_worker_that_has_stopped_asking_is_passed_over():
    seats = stopped, other = Seat(pid=1), Seat(pid=2)
    stopped.on_work(1.0, TOP, seats)
    other.on_work(1.0 + LAPSE / 2, LOW, seats)
    assert next_up(seats, 1.0 + LAPSE / 2) is stopped
    assert next_up(seats, 1.0 + LAPSE) is other


def test_a_replaced_frame_hands_its_wait_to_the_newer_one():
    resource = Resource([(TOP, PATIENCE * 0.6), (LOW, 0.01)])
    for _ in range(2):
        assert resource.turn([0, 1]) == 0
        resource.seats[1].on_pause()
    assert resource.turn([0, 1]) == 1
