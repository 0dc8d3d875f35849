from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from inferd.runtime.loader.registry import Registry
from inferd.sdk.vision import steps
from tests.support.opening import opened


def step(kind, options_type):
    """Makes the step in this process, with a real model."""

    def make(model, plugin_path=(), **options):
        context = SimpleNamespace(
            model=model,
            model_source=model,
            open_model=lambda: opened(model, plugin_path),
            find=Registry([*map(str, plugin_path)]).find,
            folder=model.parent,
            accept=Path,
        )
        return kind(context, None, msgspec.convert(options, options_type))

    return make


@pytest.fixture
def detector():
    return step(steps.Detector, steps.DetectorOptions)


@pytest.fixture
def classifier():
    return step(steps.Classifier, steps.ClassifierOptions)


@pytest.fixture
def poser():
    return step(steps.Poser, steps.PoserOptions)


@pytest.fixture
def segmenter():
    return step(steps.Segmenter, steps.SegmenterOptions)
