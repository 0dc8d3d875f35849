"""Opens models in the test's own process, as a worker does."""

import sys
from pathlib import Path
from unittest import mock

from inferd.runtime.config import reading
from inferd.runtime.config.declarations import installed
from inferd.runtime.loader.registry import Registry
from inferd.runtime.model.opening import open_model
from inferd.runtime.shared.control import Load
from inferd.runtime.store.store import Store


class Dumping:
    """Reports a model's layers to any request that asks for them, as a worker's dumper does."""

    def on_part(self, run):
        if getattr(run.request, "dumping", False):
            run.request.report(run.layers())


def opened(model, plugin_path=(), **settings):
    table = {
        "plugin_path": [str(folder) for folder in plugin_path],
        "engines": {"test": {"model": str(model), **settings}},
    }
    # A service reads the packages' manifests afresh, which takes longer than many of these tests.
    with mock.patch.object(reading, "installed", lambda afresh=False: installed()):
        config = reading.load(reading.ConfigSource.of(None, table, []))
    order = Load("test", config.engines["test"], config, ".", ".", Store("unused"), "new")
    with mock.patch.multiple(sys, path=[*sys.path], dont_write_bytecode=True):
        return open_model(order, Path(model), Registry(config.plugin_path), audience=Dumping())


def backends(model):
    return [each.backend for each in model.plan.operators]
