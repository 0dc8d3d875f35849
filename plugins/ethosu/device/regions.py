"""What the mainline driver will make of a command stream, as of Linux 7.2.13.

The driver walks the stream and works out how far it reaches into each region. It refuses a job
whose buffers are smaller than that, and does not tell the sizes. They can be above what the NPU
touches: it ignores upscaling, for one. It also refuses some streams that the NPU could run.

That version's validator, built as a library, asks for exactly these sizes in 273 jobs for the
U65-256 and the U85-256, from public models, NXP's operator tests and 40 random networks.
"""

from collections import Counter
from collections.abc import Iterator

from inferd.plugins.ethosu.device.compiled import ARENA
from inferd.plugins.ethosu.emulator.payload import Payload
from inferd.plugins.ethosu.emulator.registers import WIDE, bits, commands, encode, signed
from inferd.plugins.ethosu.emulator.u85 import U85
from inferd.sdk import InvalidInput

_NAMES = {**U85.actions, **U85.registers}  # the driver reads a U65's commands by these too
_WIDE = {name for code, name in _NAMES.items() if code & WIDE}
_NULL_POOL, _UNARY = 4, (5, 6, 7, 0x24)  # modes of POOL and of ELEMENTWISE
_MOST = 2**31  # bytes of a region. Beyond that, a negative stride was read as a positive one.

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
    for at, code, parameter, data, name in commands(PREAMBLE + payload.stream, _NAMES):
        if code in U85.registers:
            state[name] = parameter if data is None else bits(parameter, 0, 8) << 32 | data
            continue
        try:
            for region, size in state.reach(name, parameter):
                if size > _MOST:
                    raise Refused("it takes a negative stride for a huge one")
                sizes[region] = max(sizes[region], size)
        except Refused as cause:
            offset = at - len(PREAMBLE)
            error = Refused(f"the Linux driver refuses the operation at {offset:#x}: {cause}")
            error.offset = offset
            raise error from None
    return +sizes


class _State(dict[str, int]):
    """The registers, by their names. The driver fills those that were never set with ones."""

    def __init__(self, u85: bool) -> None:
        self._u85 = u85

    def __missing__(self, name: str) -> int:
        return -1 if name in _WIDE else 0xFFFF

    def reach(self, name: str, mode: int) -> Iterator[_Reach]:
        last = self["OFM_HEIGHT_M1"], self["OFM_WIDTH_M1"], self["OFM_DEPTH_M1"]
        if name == "RESIZE":
            raise Refused("it does not take the NPU's own resizing")
        if name == "DMA_START":
            yield from self._transfer()
        elif name == "ELEMENTWISE":
            first, second = self["IFM_BROADCAST"], self["IFM2_BROADCAST"]
            scalar = bits(second, 0, 8) == 8 if self._u85 else bits(second, 7)
            used = ("IFM", first, first != 8), ("IFM2", second, not (scalar or mode in _UNARY))
            for which, flags, _ in filter(lambda each: each[2], used):
                yield from self._map(which, *(0 if bits(flags, n) else last[n] for n in range(3)))
            yield from self._map("OFM", *last)
        elif name in ("CONV", "DEPTHWISE", "POOL"):
            if (name, mode) != ("POOL", _NULL_POOL):
                yield from self._map("IFM", *self._span(*last[:2]), self["IFM_DEPTH_M1"])
            if name != "POOL" and mode & 1:  # the second input holds the weights
                yield from self._map("IFM2", 0, self["IFM_DEPTH_M1"], last[2])
            elif name != "POOL":
                yield self._range("WEIGHT")
            if not bits(self["OFM_PRECISION"], 8):
                yield self._range("SCALE")
            yield from self._map("OFM", *last)

    def _span(self, row: int, column: int) -> tuple[int, int]:
        """The input's last row and column."""
        stride = self._set("KERNEL_STRIDE")
        down, across = bits(stride, 1) + 2 * bits(stride, 9), bits(stride, 0) + 2 * bits(stride, 6)
        row = row * (down + 1) + self["KERNEL_HEIGHT_M1"]
        row -= bits(self["IFM_PAD_TOP"], 0, 7) + bits(self["IFM_PAD_BOTTOM"], 0, 8)
        column = column * (across + 1) + self["KERNEL_WIDTH_M1"]
        column -= bits(self["IFM_PAD_LEFT"], 0, 7) + bits(self["IFM_PAD_RIGHT"], 0, 8)
        if min(row, column) < 0:
            raise Refused("it reads nothing but padding")
        return row, column

    def _map(self, which: str, y: int, x: int, c: int) -> Iterator[_Reach]:
        precision, region = self[f"{which}_PRECISION"], bits(self._set(f"{which}_REGION"), 0, 3)
        width, *heights = (self[f"{which}_{n}_M1"] + 1 for n in ("WIDTH0", "HEIGHT0", "HEIGHT1"))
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
        size = 1 << bits(precision, 1 if which == "OFM" else 2, 2)
        address = self._set(f"{which}_BASE{tile}") + y * self[f"{which}_STRIDE_Y"]
        if bits(precision, 6, 2) == 0:
            address += x * self[f"{which}_STRIDE_X"] + c * size
        elif bits(precision, 6, 2) == 1:
            address += c // 16 * self[f"{which}_STRIDE_C"] + (16 * x + c % 16) * size
        yield region, address + 1

    def _range(self, what: str) -> _Reach:
        region, base, length = (self._set(f"{what}_{n}") for n in ("REGION", "BASE", "LENGTH"))
        return bits(region, 0, 3), base + bits(length, 0, 32)

    def _transfer(self) -> Iterator[_Reach]:
        for end in ("DMA0_SRC", "DMA0_DST"):
            length, word = self._set("DMA0_LEN"), self[f"{end}_REGION"]
            for axis in range(bits(self._set("DMA0_SRC_REGION"), 9, 2)):
                length += signed(self[f"{end}_STRIDE{axis}"], 40)
                if length < 0:
                    raise Refused("it does not take a transfer that steps backwards")
                length *= self[f"DMA0_SIZE{axis}"]
            if not bits(word, 8):
                yield bits(word, 0, 3), self[end] + length

    def _set(self, name: str) -> int:
        if name not in self:
            raise Refused(f"it wants a value in the register {name}, which has none")
        return self[name]
