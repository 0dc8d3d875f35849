"""The GStreamer element as the tests load it, under the sanitizers."""

import os
import subprocess

from tests.support import c

PACKAGES = ["gstreamer-video-1.0", "gstreamer-allocators-1.0"]


class Element:
    """`env` lets a sanitized program find the element, and has GStreamer's tools that can."""

    def __init__(self, tmp_path_factory):
        c.require("gst-launch-1.0", "gst-inspect-1.0", "pkg-config")
        if subprocess.call(["pkg-config", "--exists", *PACKAGES]):
            c.missing("libgstreamer-plugins-base1.0-dev")
        self.library = c.Library(tmp_path_factory, "sanitized")
        folder = self.library.folder / "gstreamer"
        self.launch = folder / "gst-launch-1.0"
        self.env = {
            **c.ENVIRONMENT,
            "GST_PLUGIN_PATH": str(self.library.folder / "lib/gstreamer-1.0"),
            "GST_REGISTRY": str(folder / "registry"),
            "G_DEBUG": "fatal-warnings",
            "G_SLICE": "always-malloc",
            "PATH": f"{folder}:{os.environ['PATH']}",
        }
        self.library.once(self.launch, self._install)

    def _install(self):
        self.launch.parent.mkdir(exist_ok=True)
        asan = c.run("gcc", "-print-file-name=libasan.so").decode().strip()
        preloading = {"LD_PRELOAD": asan, "ASAN_OPTIONS": "detect_leaks=0"}
        # The system's plugins are listed first, since that is much slower under the sanitizers.
        c.run("gst-inspect-1.0", "queue", env={**self.env, "GST_PLUGIN_PATH": "", "G_DEBUG": ""})
        c.run("gst-inspect-1.0", "inferd", env=self.env | preloading)
        words = " ".join(f"{name}={value}" for name, value in preloading.items())
        for tool in (self.launch.with_name("gst-inspect-1.0"), self.launch):
            tool.write_text(f'#!/bin/sh\nPATH=${{PATH#*:}} {words} exec {tool.name} "$@"\n')
            tool.chmod(0o755)

    def film(self, path, source, **how):
        """Write what `source` gives to a video file."""
        steps = f"{source} ! jpegenc ! avimux ! filesink".split()
        c.run(self.launch, "-q", *steps, f"location={path}", env=self.env, **how)
        return path
