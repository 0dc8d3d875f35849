import mmap
import resource
import subprocess
import sys

from inferd.sdk.plugin import Plugin, Response, plugin_interface_impl

RLIMIT_LOCKS = 10  # which marks a worker and its descendants
HOG = [sys.executable, "-c", "kept = [b'x' * 1_000_000 for _ in range(1000)]"]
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
            case b"shared":
                while True:
                    kept.append(mmap.mmap(-1, 2**20, mmap.MAP_SHARED | mmap.MAP_POPULATE))
            case b"child":
                subprocess.run(HOG, check=True)
            case b"unmarked":  # a child that the server cannot find, and so leaves to the kernel
                mark, most = resource.getrlimit(RLIMIT_LOCKS)
                resource.setrlimit(RLIMIT_LOCKS, (most, most))
                try:
                    subprocess.run(HOG, check=True)
                finally:
                    resource.setrlimit(RLIMIT_LOCKS, (mark, most))
        return Response(b"")
