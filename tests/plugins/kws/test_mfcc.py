import numpy as np
import pytest
import soundfile

from inferd.plugins.kws.mfcc import Features, Mfcc, SlidingWindow


def test_features_match_those_that_the_model_was_trained_on(data):
    vectors = sorted((data / "vectors/kws").glob("*.in.bin"))
    assert len(vectors) > 10
    for vector in vectors:
        name, second = vector.name.removesuffix(".in.bin").rsplit("_", 1)
        audio, _ = soundfile.read(data / f"inputs/kws/{name}.wav", dtype="int16")
        window = SlidingWindow(Mfcc(Features()))
        for hop in audio[: 16_000 * (int(second) + 1)].reshape(-1, 1600):
            coefficients = window.advance(hop)
        steps = (coefficients.ravel() / 0.5847029 + 83).clip(-128, 127)
        assert np.abs(steps - np.fromfile(vector, "int8")).max() <= 1, vector.name


@pytest.mark.parametrize("hop", [320, 1600, 777, 16_000])
def test_frames_that_are_kept_equal_fresh_ones(hop):
    mfcc = Mfcc(Features())
    audio = np.random.default_rng(0).integers(-9000, 9000, (32_000 // hop, hop), "int16")
    window = SlidingWindow(mfcc)
    slid = [window.advance(each) for each in audio][-1]
    np.testing.assert_allclose(
        slid, SlidingWindow(mfcc).advance(audio.ravel()[-16_000:]), atol=1e-4
    )


@pytest.mark.parametrize(("gain", "difference"), [("peak", 0), ("none", np.log(4) * np.sqrt(80))])
def test_loudness_counts_only_without_peak_gain(gain, difference):
    audio = np.random.default_rng(0).integers(-2000, 2000, 16_000, "int16")
    quiet, loud = (SlidingWindow(Mfcc(Features(gain=gain))).advance(audio * n) for n in (1, 4))
    np.testing.assert_allclose(loud[:, 0] - quiet[:, 0], difference, atol=1e-3)


@pytest.mark.parametrize("settings", [{"window": 100}, {"highest": 9000}, {"coefficients": 41}])
def test_settings_that_contradict_each_other_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Features(**settings)
