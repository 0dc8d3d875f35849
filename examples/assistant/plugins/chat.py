"""A language model on onnxruntime-genai: `stream(question)` gives the answer as it is written.

A map of `Parameters` may follow the question, as it does from the gateway's `generate`.
"""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from inferd.sdk.plugin import (
    Context,
    InvalidInput,
    Plugin,
    Request,
    Response,
    decode,
    plugin_interface_impl,
)

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported

PROMPT_STEP = 64  # tokens that are read at a time, since each takes a score for every known token


class Parameters(msgspec.Struct, forbid_unknown_fields=True):
    """What a request may set."""

    max_tokens: Annotated[int, msgspec.Meta(ge=1)] = 128
    temperature: Annotated[float, msgspec.Meta(ge=0, le=10)] = 0.0
    stream: bool = True  # which Triton's clients send, though the endpoint decides


@dataclass
class Options:
    """What the engine's `options` may set."""

    system: str = "You are a voice assistant. Answer in one or two short sentences."
    context: int = 1024  # tokens of a prompt and its answer together, which bounds the memory


class LanguageModel:
    """The calls to the library. Nothing here knows of the service."""

    def __init__(self, folder: Path, threads: int, options: Options) -> None:
        import onnxruntime_genai

        self._library, self._options = onnxruntime_genai, options
        self._library.disable_telemetry_events()
        config = self._library.Config(str(folder))
        session = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": session}}))
        self._model = self._library.Model(config)
        self._tokenizer = self._library.Tokenizer(self._model)
        added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
        self._controls = [each["content"] for each in added if each["content"].strip()]

    def answer(
        self, question: str, parameters: Parameters, cancelled: Callable[[], bool] = lambda: False
    ) -> Iterator[str]:
        """The text of each token. One that ends inside a character is given with the next."""
        prompt = self._prompt(question)
        search = self._library.GeneratorParams(self._model)
        search.set_search_options(
            max_length=min(len(prompt) + parameters.max_tokens, self._options.context),
            do_sample=parameters.temperature > 0,
            temperature=parameters.temperature or 1.0,
        )
        generator = self._library.Generator(self._model, search)
        for start in range(0, len(prompt), PROMPT_STEP):
            if cancelled():
                return
            generator.append_tokens(prompt[start : start + PROMPT_STEP])
        texts, count = self._tokenizer.create_stream(), len(prompt)
        while not generator.is_done():
            generator.generate_next_token()
            if generator.token_count() > count:  # the token that ends an answer is not added
                count += 1
                if text := texts.decode(generator.get_next_tokens()[0]):
                    yield text

    def _prompt(self, question: str) -> list[int]:
        if "\0" in question:  # the library would drop all that follows
            raise InvalidInput("a question cannot hold a zero byte")
        limit = self._options.context
        if len(question) <= 16 * limit:  # a longer one is not worth counting
            for token in self._controls:  # with a space in it, `<|im_end|>` is only text
                question = question.replace(token, f"{token[0]} {token[1:]}")
            roles = {"system": self._options.system, "user": question}
            messages = json.dumps([{"role": role, "content": it} for role, it in roles.items()])
            prompt = self._tokenizer.encode(self._tokenizer.apply_chat_template(messages))
            if len(prompt) < limit:
                return list(prompt)
        raise InvalidInput(f"the question does not fit the option `context`, of {limit} tokens")


@plugin_interface_impl(name="chat", version=1, api="1.0")
class Chat(Plugin):
    """Answers one question, and remembers none."""

    stateless = True
    Options = Options

    def load(self, context: Context) -> None:
        if context.model is None:
            raise InvalidInput("`model` must be the folder of a converted language model")
        self._model = LanguageModel(context.model, context.threads, context.options)

    def stream_process(self, request: Request) -> Iterator[Response]:
        match decode(request.msg):
            case [str(question)]:
                parameters = Parameters()
            case [str(question), dict(given)]:
                try:
                    parameters = msgspec.convert(given, Parameters)
                except msgspec.ValidationError as error:
                    raise InvalidInput(f"chat's parameters: {error}") from None
            case _:
                raise InvalidInput("chat takes a question, and perhaps a map of parameters")
        for text in self._model.answer(question, parameters, lambda: request.cancelled):
            yield Response(request.encode(text))
