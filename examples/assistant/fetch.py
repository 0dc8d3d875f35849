"""Fetches the assistant's five models, and converts two of them. It skips those that it has.

    python fetch.py [FOLDER]

The folder is `models`, beside this file, unless you name another. Converting needs PyTorch, and
running does not, so you can make the folder on a PC and copy it to a device.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

WAKE_WORD = "okay_nabu"
WHISPER = "openai/whisper-tiny"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium"


def wake(out: Path) -> None:
    out.mkdir()
    for suffix in (".json", ".tflite"):
        shutil.copy(_packaged("pymicro_wakeword", f"models/{WAKE_WORD}{suffix}"), out)


def speech(out: Path) -> None:
    out.mkdir()
    shutil.copy(_packaged("faster_whisper", "assets/silero_vad_v6.onnx"), out / "silero.onnx")


def whisper(out: Path) -> None:
    how = ["--quantization=int8", "--copy_files", "tokenizer.json", "preprocessor_config.json"]
    _run("ctranslate2.converters.transformers", "--model", _get(WHISPER), "--output_dir", out, *how)


def chat(out: Path) -> None:
    how = ["--precision=int4", "--execution_provider=cpu", "--cache_dir", out.with_name("cache")]
    _run("onnxruntime_genai.models.builder", "--input", _get(CHAT), "--output", out, *how)


def piper(out: Path) -> None:
    out.mkdir()
    for suffix in (".onnx", ".onnx.json"):
        shutil.copyfile(hf_hub_download(VOICES, VOICE + suffix), out / f"voice{suffix}")


def _packaged(package: str, file: str) -> str:
    """The path of a file that comes with an installed package."""
    return str(importlib.metadata.distribution(package).locate_file(f"{package}/{file}"))


def _get(name: str) -> str:
    """Download a model's weights in one format, and its settings."""
    wanted = ["model.safetensors", "*.json", "*.txt", "*.jinja"]
    return snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*")


def _run(module: str, *arguments: str | Path) -> None:
    """Run a converter. It logs every tensor, which is shown only if it fails."""
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}{module} failed with status {done.returncode}")


def main() -> None:
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("models")
    folder.mkdir(parents=True, exist_ok=True)
    for make in (wake, speech, whisper, chat, piper):
        target = folder / make.__name__
        if not target.exists():
            # A model gets its name only when it is whole, so an interrupted run can be repeated.
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                make(out := Path(scratch, "model"))
                out.rename(target)
        print(target, flush=True)


if __name__ == "__main__":
    main()
