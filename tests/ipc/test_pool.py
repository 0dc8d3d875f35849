import itertools
import os
import warnings

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, rule

from inferd.ipc.block import end_loan, lend
from inferd.ipc.datainfo import DataInfo
from inferd.ipc.pool import IDLE_SECONDS, SMALLEST_SEGMENT, Pool, Quota
from inferd.ipc.segment import Segment
from inferd.sdk import LimitExceeded, OwnershipError, ProtocolError

QUOTA = 2**20


def new_pool(quota=QUOTA):
    return Pool(Quota(quota), lambda: None)


class Ownership(RuleBasedStateMachine):
    """Each buffer is filled with its own number, which every holder must keep seeing."""

    buffers, holders = Bundle("buffers"), Bundle("holders")

    def __init__(self):
        super().__init__()
        self.pool, self.now, self.numbers = new_pool(), 0.0, itertools.count(1)
        self.owned, self.freed, self.views, self.loans = {}, {}, {}, {}

    @rule(target=buffers, length=st.sampled_from([0, 1, 64, 65, 5000, 70_000, 400_000]))
    def allocate(self, length):
        number = next(self.numbers)
        try:
            self.owned[number] = DataInfo(((self.pool.block(length), 0, length),))
        except LimitExceeded:
            assert self.owned or self.views or self.loans
        else:
            array = self.owned[number].array()
            assert array.ctypes.data % 64 == 0 or not length
            array[:] = number % 256
        return number

    @rule(number=buffers)
    def free(self, number):
        if number in self.owned:
            self.freed[number] = self.owned.pop(number)
            self.freed[number].free()
        elif number in self.freed:
            for use in (DataInfo.free, DataInfo.array, bytes):
                with pytest.raises(OwnershipError):
                    use(self.freed[number])

    @rule(number=buffers)
    def forget(self, number):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            was_owned = self.owned.pop(number, None) is not None
        assert [each.category for each in caught] == [ResourceWarning] * was_owned

    @rule(target=holders, number=buffers, kind=st.sampled_from(["array", "data", "loan"]))
    def hold(self, number, kind):
        key, buffer = next(self.numbers), self.owned.get(number)
        if buffer is not None and kind == "loan":
            self.loans[key] = (number, buffer.spans())
            lend(key, buffer.spans())
        elif buffer is not None:
            self.views[key] = (number, (buffer.array() if kind == "array" else buffer.data)[1:])
        return key

    @rule(key=consumes(holders))
    def let_go(self, key):
        self.views.pop(key, None)
        if key in self.loans:
            del self.loans[key]
            end_loan(key)

    @rule()
    def time_passes(self):
        self.now += IDLE_SECONDS
        self.pool.trim(self.now)

    @invariant()
    def every_holder_sees_its_own_data(self):
        loans = [(number, spans[0][0].memory) for number, spans in self.loans.values()]
        for number, memory in [*self.owned.items(), *self.views.values(), *loans]:
            assert not bytes(memory).strip(bytes([number % 256]))

    @invariant()
    def lent_is_true(self):
        lent = {number for number, _ in self.loans.values()}
        assert all(buffer.lent == (number in lent) for number, buffer in self.owned.items())

    @invariant()
    def the_quota_holds(self):
        assert self.pool.size <= QUOTA

    def teardown(self):
        for number in list(self.owned):
            self.free(number)
        self.views.clear()
        while self.loans:
            end_loan(self.loans.popitem()[0])
        self.time_passes()
        self.time_passes()
        assert self.pool.size == 0


TestOwnership = Ownership.TestCase
TestOwnership.settings = settings(max_examples=40, stateful_step_count=40)


def test_a_pool_starts_small_and_reuses_its_blocks():
    pool = new_pool()
    places = {(block.segment.id, block.offset) for block in (pool.block(100) for _ in range(50))}
    assert len(places) <= 2
    assert pool.size == SMALLEST_SEGMENT


def test_many_blocks_take_few_segments():
    pool = new_pool(2**30)
    blocks = [pool.block(20_000) for _ in range(2000)]
    assert len({block.segment.id for block in blocks}) < 40
    assert pool.size < 1.3 * 2000 * 20_032


def test_growing_sizes_do_not_pile_up():
    pool = new_pool()
    for length in range(100_000, QUOTA, 50_000):
        pool.block(length)
    assert pool.size <= QUOTA


def test_the_quota_error_has_the_numbers_and_the_setting():
    with pytest.raises(LimitExceeded, match=rf"2097152 more bytes.* 0 of its {QUOTA}.*quota"):
        new_pool().block(2 * QUOTA)


def test_only_its_maker_can_change_a_segment():
    segment = Segment.create(4096)
    assert os.fstat(segment.fd).st_blocks * 512 >= 4096
    for change in (lambda fd: os.ftruncate(fd, 0), lambda fd: os.write(fd, b"x")):
        with pytest.raises(PermissionError):
            change(segment.fd)
    theirs = Segment.adopt(os.dup(segment.fd), 4096)
    segment.memory[0] = 7
    assert theirs.memory[0] == 7
    assert theirs.memory.readonly
    with pytest.raises(ProtocolError, match="4097 bytes and has 4096"):
        Segment.adopt(os.dup(segment.fd), 4097)


def test_segments_stay_few_up_to_the_end_of_the_quota():
    pool, blocks = new_pool(14 * 2**20), []
    with pytest.raises(LimitExceeded):
        while True:
            blocks.append(pool.block(8192))
    assert len(blocks) == 14 * 2**20 // 8192
    assert len({block.segment for block in blocks}) < 40
