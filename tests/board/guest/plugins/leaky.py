import mmap

from inferd.sdk.plugin import Plugin, Response, plugin_interface_impl

kept = []


@plugin_interface_impl(name="leaky", version=1, api="1.0")
class Leaky(Plugin):
    stateless = True

    def sync_process(self, request):
        match bytes(request.msg.data):
            case b"drip":
                kept.append(b"x" * 4_000_000)
            case b"flood":
                while True:
                    kept.append(b"x" * 1_000_000)
            case b"hidden":  # the server watches only private memory, which leaves it to the kernel
                while True:
                    kept.append(mmap.mmap(-1, 2**22, mmap.MAP_SHARED | mmap.MAP_POPULATE))
        return Response(b"")
