"""The installed library, as its users and its manual use it."""

import re

import pytest

from benchmarks import c_client
from inferd.ipc.errors import RetCode
from inferd.sdk import Client, InvalidInput, Service
from inferd.tools.bench.measure import Settings
from tests.support import ROOT, c
from tests.support.detectors import ssd
from tests.support.tflite import add_constant


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return c.Library(tmp_path_factory, "sanitized")


def example(page, path, language="c", index=0):
    text = (ROOT / "docs" / page).read_text("utf-8")
    path.write_text(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)[index])
    return path


def test_the_shared_library_exports_the_header_and_nothing_else(library):
    header = "".join(path.read_text() for path in (library.folder / "include").iterdir())
    symbols = c.run("nm", "-D", "--defined-only", library.folder / "lib/libaie.so").decode()
    declared = re.findall(r"^AIE_API [^(]*\b(aie_\w+)\(", header, re.MULTILINE)
    assert sorted(re.findall(r" T (aie\w+)", symbols)) == sorted(declared)


def test_the_header_has_the_codes_of_python():
    codes = re.findall(r"AIE_(\w+) = (-?\d+)", (c.SOURCE / "include/aie.h").read_text())
    assert len(codes) > 15
    assert all(RetCode[name] == int(value) for name, value in codes)


def test_cpp_can_use_it(library, tmp_path):
    c.require("g++")
    (tmp_path / "a.cc").write_text(
        "#include <aie.h>\nint main() { return aie_client_dispatch(nullptr) != AIE_NULL_PARAM; }"
    )
    flags = ["-std=c++11", *c.WARNINGS, *library.flags, f"-Wl,-rpath,{library.folder}/lib"]
    c.run("g++", *flags, "a.cc", *library.options(), cwd=tmp_path)
    c.run(tmp_path / "a.out")


def test_the_manuals_examples_work(library, tmp_path):
    infer = library.program(example("c.md", tmp_path / "manual.c"))
    detect = library.program(example("c.md", tmp_path / "detect.c", index=1))
    plugin = example("c.md", tmp_path / "invert.c", index=2)
    flags = ["-shared", "-fPIC", *c.WARNINGS, "-I", library.folder / "include"]
    c.run("gcc", *flags, plugin, "-o", tmp_path / "invert.so")
    config = {"plugin_path": [str(tmp_path)], "engines": {"invert": {"plugin": "invert"}}}
    model = ssd(tmp_path / "ssd.tflite", range(4))
    config["engines"]["things"] = {"plugin": "object-detection", "model": model, "preload": True}
    with (
        Service([add_constant(tmp_path / "add.tflite")], config=config) as service,
        Client(service.dir) as client,
    ):
        env = {**c.ENVIRONMENT, "INFERD_DIR": str(service.dir)}
        printed = c.run(*infer, "add", env=env)
        found = c.run(*detect, input=bytes(2 * 640 * 720), env=env)
        assert found.splitlines() == [b"1 at 160, 60", b"0 at 360, 120"] * 2
        with client.prepare("invert") as session, session.process(b"\0\1\xff") as result:
            assert bytes(result) == b"\xff\xfe\0"
            with pytest.raises(InvalidInput, match="the frame is empty"):
                session.process(b"")
    assert printed.split() == [b"2", b"3", b"4", b"5"]


PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(user C CXX)
{}
add_executable(infer_cpp infer.cc)
set_target_properties(infer_cpp PROPERTIES CXX_STANDARD 20 CXX_EXTENSIONS OFF)
target_link_libraries(infer_cpp PRIVATE aie::aie_static)
"""


def test_cmake_finds_it_and_the_manuals_example_is_cpp_too(library, tmp_path):
    c.require("g++")
    example("c.md", tmp_path / "infer.c")
    example("c.md", tmp_path / "infer.cc")
    lines = example("c.md", tmp_path / "CMakeLists.txt", "cmake").read_text()
    (tmp_path / "CMakeLists.txt").write_text(PROJECT.format(lines))
    flags = " ".join(["-Wall", "-Wpedantic", "-Werror", *library.flags])
    settings = {"PREFIX_PATH": library.folder, "C_FLAGS": flags, "CXX_FLAGS": flags}
    c.run("cmake", ".", *(f"-DCMAKE_{name}={x}" for name, x in settings.items()), cwd=tmp_path)
    c.run("cmake", "--build", tmp_path)
    with Service([add_constant(tmp_path / "model.tflite")]) as service:
        for program in ("infer", "infer_cpp"):
            printed = c.run(tmp_path / program, env={**c.ENVIRONMENT, "INFERD_DIR": service.dir})
            assert printed.split() == [b"2", b"3", b"4", b"5"]


def test_the_benchmark_reports_a_round_trip_and_a_small_process(monkeypatch):
    monkeypatch.setenv("CMAKE_BUILD_TYPE", "None")  # which builds in half the time
    c.require_msgpack("gcc", c.ENVIRONMENT)
    round_trip, resident = c_client.measure(Settings(None, None, quick=True))
    assert round_trip.ratio > 0
    assert resident.value <= 3
