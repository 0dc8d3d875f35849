import json

from tests.support import inferd


def test_each_ratio_is_to_a_baseline_of_the_same_run():
    done = inferd("bench", "recovery", "--quick", "--json")
    assert done.returncode == 0, done.stderr
    figures = {each["name"]: each for each in json.loads(done.stdout)["figures"]}
    figure = figures["kill to next answer"]
    assert figure["ratio"] == figure["value"] / figure["baseline"]
    assert figure["met"] == (figure["ratio"] <= figure["at_most"])
    assert figures["kill to callback"]["ratio"] is None
