"""What the mainline driver will make of a command stream, as of Linux 7.2.13.

The driver walks the stream and works out how far it reaches into each region. It refuses a job
whose buffers are smaller than that, and does not tell the sizes. They can be above what the NPU
touches: it ignores upscaling, for one. It also refuses some streams that the NPU could run.
"""

from collections import Counter
from collections.abc import Iterator

from inferd.plugins.ethosu.compiled import ARENA
from inferd.plugins.ethosu.payload import Payload
from inferd.plugins.ethosu.registers import bits, commands, encode, signed
from inferd.sdk import InvalidInput

_CONV, _DEPTHWISE, _POOL, _ELEMENTWISE, _RESIZE, _DMA = 0x02, 0x03, 0x05, 0x06, 0x07, 0x10
_UNARY = (5, 6, 7, 0x24)
_MOST = 2**31  # bytes of a region. Beyond that, a negative stride was read as a positive one.

# The registers of a feature map: its precision, its first tile size and its first address.
_IFM, _OFM, _IFM2 = (0x105, 0x10A, 0x4000), (0x114, 0x11A, 0x4010), (0x185, 0x18A, 0x4080)

#: Goes before every stream. The driver wants a range of scales even for a maximum pooling, and
#: Vela's older compiler sets none until a convolution needs it.
PREAMBLE = encode("SCALE_REGION", ARENA) + encode("SCALE_BASE") + encode("SCALE_LENGTH")

_Reach = tuple[int, int]  # a region, and the size that it needs


class Refused(InvalidInput):
    """The driver would refuse the operation at `offset`."""

    offset = 0


def needs(payload: Payload) -> Counter[int]:
    """The bytes of each region that the driver asks for, given `PREAMBLE` and the stream."""
    sizes, state = Counter[int](), _State(payload.accelerator.product == "u85")
    for command in commands(PREAMBLE + payload.stream):
        offset, (code, parameter, data) = command.offset - len(PREAMBLE), command[1:4]
        if code >= 0x100:
            state[code] = parameter if data is None else bits(parameter, 0, 8) << 32 | data
            continue
        try:
            for region, size in state.reach(code, parameter):
                if size > _MOST:
                    raise Refused("it takes a negative stride for a huge one")
                sizes[region] = max(sizes[region], size)
        except Refused as cause:
            error = Refused(f"the Linux driver refuses the operation at {offset:#x}: {cause}")
            error.offset = offset
            raise error from None
    return +sizes


class _State(dict[int, int]):
    """The registers, by their codes. The driver fills those that were never set with ones."""

    def __init__(self, u85: bool) -> None:
        self._u85 = u85

    def __missing__(self, code: int) -> int:
        return -1 if code & 0x4000 else 0xFFFF

    def reach(self, code: int, parameter: int) -> Iterator[_Reach]:
        last = self[0x112], self[0x111], self[0x113]  # the output's last row, column and channel
        if code == _RESIZE:
            raise Refused("it does not take the NPU's own resizing")
        if code == _DMA:
            yield from self._transfer()
        elif code == _ELEMENTWISE:
            first, second = self[0x108], self[0x180]  # which axes are broadcast
            scalar = bits(second, 0, 8) == 8 if self._u85 else bits(second, 7)
            used = (_IFM, first, first != 8), (_IFM2, second, not (scalar or parameter in _UNARY))
            for where, flags, _ in filter(lambda each: each[2], used):
                yield from self._map(where, *(0 if bits(flags, n) else last[n] for n in range(3)))
            yield from self._map(_OFM, *last)
        elif code in (_CONV, _DEPTHWISE, _POOL):
            if (code, parameter) != (_POOL, 4):
                yield from self._map(_IFM, *self._span(*last[:2]), self[0x104])
            if code != _POOL and parameter & 1:  # the second input holds the weights
                yield from self._map(_IFM2, 0, self[0x104], last[2])
            elif code != _POOL:
                yield self._range(0x128, 0x4020)
            if not bits(self[0x114], 8):
                yield self._range(0x129, 0x4022)
            yield from self._map(_OFM, *last)

    def _span(self, row: int, column: int) -> tuple[int, int]:
        """The input's last row and column."""
        stride = self._set(0x122)
        down, across = bits(stride, 1) + 2 * bits(stride, 9), bits(stride, 0) + 2 * bits(stride, 6)
        row = row * (down + 1) + self[0x121] - bits(self[0x100], 0, 7) - bits(self[0x103], 0, 8)
        column = column * (across + 1) + self[0x120]
        column -= bits(self[0x101], 0, 7) + bits(self[0x102], 0, 8)
        if min(row, column) < 0:
            raise Refused("it reads nothing but padding")
        return row, column

    def _map(self, where: tuple[int, int, int], y: int, x: int, c: int) -> Iterator[_Reach]:
        precision, sizes, base = self[where[0]], where[1], where[2]
        region = bits(self._set(sizes + 5), 0, 3)
        width, *heights = (self[sizes + n] + 1 for n in range(3))
        storage, tile = bits(precision, 14, 2) if self._u85 else 0, 0
        if storage == 2:  # chained: it never leaves the NPU
            return
        if storage == 0:
            if x >= width:
                x, tile = x - width, 1
            if y >= heights[tile]:
                y, tile = y - heights[tile], tile + 2
        elif storage == 1:
            tile = 2 if y >= heights[1] else int(y >= heights[0])
            y -= [0, *heights][tile]
        else:
            raise Refused("it does not know this way of storing a feature map")
        size = 1 << bits(precision, 1 if where is _OFM else 2, 2)
        address = self._set(base + tile) + y * self[base + 5]
        if bits(precision, 6, 2) == 0:
            address += x * self[base + 4] + c * size
        elif bits(precision, 6, 2) == 1:
            address += c // 16 * self[base + 6] + (16 * x + c % 16) * size
        yield region, address + 1

    def _range(self, region: int, base: int) -> _Reach:
        return bits(self._set(region), 0, 3), self._set(base) + bits(self._set(base + 1), 0, 32)

    def _transfer(self) -> Iterator[_Reach]:
        for side in range(2):  # the source, then the destination
            length = self._set(0x4032)
            for axis in range(bits(self._set(0x130), 9, 2)):
                length += signed(self[0x4033 + 2 * side + axis], 40)
                if length < 0:
                    raise Refused("it does not take a transfer that steps backwards")
                length *= self[0x132 + axis]
            if not bits(self[0x130 + side], 8):
                yield bits(self[0x130 + side], 0, 3), self[0x4030 + side] + length

    def _set(self, code: int) -> int:
        if code not in self:
            raise Refused(f"it wants a value in the register {code:#x}, which has none")
        return self[code]
