"""LiteRT's `Interpreter`.

An engine runs one subgraph of a model: the main one, or that of its `signature`. The tensors that a
program sets and gets are arrays in its own process, and `invoke` sends the inputs as one request.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.errors import InvalidInput
from inferd.sdk.client import Client
from inferd.sdk.compat._served import Engine, Served, run, unsupported
from inferd.sdk.session import Session

Details = dict[str, Any]


class Interpreter:
    """Stands in for `ai_edge_litert.interpreter.Interpreter`. Like that, it is for one thread.

    The engine's settings decide how the model runs, so the runtime's other arguments, such as
    `num_threads` and `experimental_delegates`, are ignored.

    Args:
        model_path: The model. An engine must serve a file with the same content.
        model_content: The model's bytes, in place of its path.
        client: By default it has one of its own, to the installed service.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        *arguments: object,
        client: Client | None = None,
        **ignored: object,
    ) -> None:
        if model_path and not model_content:
            self._served = Served(os.fsdecode(model_path), client)
        elif model_content and not model_path:
            self._served = Served(bytes(model_content), client)
        else:
            raise InvalidInput("give either model_path or model_content")
        self._file = self._served.description
        if self._file.get("format") != "tflite":
            self.close()
            raise InvalidInput(f"{model_path or 'model_content'} is not a TFLite model")
        self._used: dict[int, Session] = {}  # by subgraph
        self._main = _Subgraph(self, 0)

    def allocate_tensors(self) -> None:
        """Make the inputs, in their present shapes."""
        self._main.allocate()

    def get_input_details(self) -> list[Details]:
        """Describe each input, with its `index`, `shape`, `dtype` and `quantization`."""
        return [*map(self._main.details, self._main.inputs)]

    def get_output_details(self) -> list[Details]:
        """Describe each output."""
        return [*map(self._main.details, self._main.outputs)]

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        """Change an input's shape. As with `strict`, only the model's free dimensions can."""
        self._main.resize(input_index, tuple(map(int, tensor_size)))

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copy `value` into an input, whose type and shape it must have."""
        self._main.set(tensor_index, value)

    def invoke(self) -> None:
        """Run the model on the inputs as they are now."""
        self._main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> NDArray[Any]:
        """Give a copy of an input or output."""
        if subgraph_index:
            raise NotImplementedError("use `get_signature_runner` for another subgraph's tensors")
        return self._main.array(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], NDArray[Any]]:
        """Give a function that gives the input or output itself, to read or write in place."""
        return lambda: self._main.array(tensor_index)

    def reset_all_variables(self) -> None:
        """Start the model's state afresh."""
        for session in self._used.values():
            if not session.info.stateless:
                session.reset()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        """Name each signature's inputs and outputs."""
        return {
            key: {side: sorted(signature[side]) for side in ("inputs", "outputs")}
            for key, signature in sorted(self._file["signatures"].items())
        }

    def get_signature_runner(self, signature_key: str | None = None) -> "SignatureRunner":
        """Give a function from inputs by name to outputs by name. An engine must serve it."""
        known = self._file["signatures"]
        if signature_key is None and len(known) == 1:
            (signature_key,) = known
        if signature_key not in known:
            raise InvalidInput(f"signature_key is {signature_key!r}; the model has {list(known)}")
        signature = known[signature_key]
        subgraph = _Subgraph(self, signature["subgraph"]) if signature["subgraph"] else self._main
        subgraph.session()
        return SignatureRunner(subgraph, signature["inputs"], signature["outputs"])

    def close(self) -> None:
        """Release the engine now. Otherwise that happens when this object is dropped."""
        self._served.close()

    get_tensor_details = unsupported("get_tensor_details", "`inferd dump` shows inner tensors")


class SignatureRunner:
    """Runs one of a model's signatures. Its inputs and outputs map names to tensors' indices."""

    def __init__(
        self, subgraph: "_Subgraph", inputs: Mapping[str, int], outputs: Mapping[str, int]
    ) -> None:
        self._subgraph, self._inputs, self._outputs = subgraph, inputs, outputs

    def __call__(self, /, **inputs: Any) -> dict[str, NDArray[Any]]:
        if inputs.keys() != self._inputs.keys():
            raise InvalidInput(f"the signature takes {list(self._inputs)}, not {list(inputs)}")
        subgraph = self._subgraph
        for name, value in inputs.items():
            subgraph.resize(self._inputs[name], np.shape(value))
        subgraph.allocate()
        for name, value in inputs.items():
            subgraph.set(self._inputs[name], value)
        subgraph.invoke()
        return {name: subgraph.array(index).copy() for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(index) for name, index in self._outputs.items()}


class _Subgraph:
    """The inputs and outputs of one subgraph, by their indices in the file."""

    def __init__(self, interpreter: Interpreter, number: int) -> None:
        # It keeps no reference to the interpreter, which a cycle would keep open.
        self._served, self._used, self._number = interpreter._served, interpreter._used, number
        self._file = interpreter._file
        stored = self._file["subgraphs"][number]
        self.inputs: list[int] = [each["index"] for each in stored["inputs"]]
        self.outputs: list[int] = [each["index"] for each in stored["outputs"]]
        self._stored = {each["index"]: each for each in (*stored["inputs"], *stored["outputs"])}
        self._shapes = {index: tuple(each["shape"]) for index, each in self._stored.items()}
        self._arrays: dict[int, NDArray[Any]] = {}
        self._allocated = False
        self._resized = False  # since the latest run, so the outputs' shapes are not known

    def session(self) -> Session:
        signatures = self._file["signatures"]

        def runs_this(engine: Engine) -> bool:
            key = engine["signature"] or self._file["default"]
            return bool(signatures.get(key, {"subgraph": 0})["subgraph"] == self._number)

        keys = [key for key, each in signatures.items() if each["subgraph"] == self._number]
        setting = f'`signature = "{keys[0]}"`' if keys else "its main subgraph"
        session = self._served.session(runs_this, setting)
        used = {**self._used, self._number: session}
        if len(used) > 1 and not all(each.info.stateless for each in used.values()):
            raise NotImplementedError(
                "each signature runs in an engine of its own, so they cannot share variables"
            )
        self._used[self._number] = session
        return session

    def details(self, index: int) -> Details:
        stored, shape = self._stored[index], self._shape(index)
        scales, zero_points = stored["scales"], stored["zero_points"]
        return {
            "name": stored["name"],
            "index": index,
            "shape": np.array(shape, np.int32),
            "shape_signature": np.array(stored["shape_signature"] or shape, np.int32),
            "dtype": np.dtype(stored["dtype"]).type,
            "quantization": (*scales, *zero_points) if len(scales) == 1 else (0.0, 0),
            "quantization_parameters": {
                "scales": np.array(scales, np.float32),
                "zero_points": np.array(zero_points, np.int32),
                "quantized_dimension": stored["axis"],
                "block_size": 0,
            },
            "sparsity_parameters": {},
        }

    def resize(self, index: int, shape: tuple[int, ...]) -> None:
        self._check_input(index)
        if shape == self._shapes[index]:
            return
        spec = self.session().inputs[self.inputs.index(index)]
        if min(shape, default=0) < 0:
            raise InvalidInput(f"tensor_size cannot be {list(shape)}")
        if spec.shape is not None and (
            len(shape) != len(spec.shape)
            or any(fixed not in (None, size) for fixed, size in zip(spec.shape, shape, strict=True))
        ):
            raise NotImplementedError(
                f"an engine resizes only free dimensions, so {spec.name!r} of the shape "
                f"{spec.shape} cannot become {shape}; export the model with those dimensions free"
            )
        self._shapes[index], self._allocated, self._resized = shape, False, True

    def allocate(self) -> None:
        if not self._allocated:
            self._arrays, self._allocated = {}, True

    def array(self, index: int) -> NDArray[Any]:
        if index not in self._stored:
            raise NotImplementedError(
                f"tensor {index} is no input or output; `inferd dump` shows inner tensors"
            )
        self._check_allocated()
        if index not in self._arrays:
            dtype, shape = self._stored[index]["dtype"], self._shape(index)
            is_text = dtype == "bytes"
            self._arrays[index] = np.full(shape, b"", object) if is_text else np.zeros(shape, dtype)
        return self._arrays[index]

    def set(self, index: int, value: Any) -> None:
        self._check_input(index)
        array, value = self.array(index), np.asarray(value)
        typed = value.dtype.kind in "SUO" if array.dtype == object else value.dtype == array.dtype
        if not typed or value.shape != array.shape:
            stored = self._stored[index]
            raise InvalidInput(
                f"input {stored['name']!r} must be {stored['dtype']} of shape {array.shape}; "
                f"given was {value.dtype.name} of shape {value.shape}"
            )
        array[...] = value

    def invoke(self) -> None:
        self._check_allocated()
        outputs = run(self.session(), *map(self.array, self.inputs))
        for index, output in zip(self.outputs, outputs, strict=True):
            self._arrays[index], self._shapes[index] = output, output.shape
        self._resized = False

    def _shape(self, index: int) -> tuple[int, ...]:
        """An output's shape in the file may be missing, or may be that for other inputs."""
        if self._allocated and index not in self.inputs and index not in self._arrays:
            session = self.session()
            known = session.outputs[self.outputs.index(index)].shape
            if self._resized and session.info.stateless:  # so a run changes nothing else
                with suppress(InvalidInput):
                    self.invoke()
            elif known is not None and None not in known:
                self._shapes[index] = known
        return self._shapes[index]

    def _check_input(self, index: int) -> None:
        if index not in self.inputs:
            raise NotImplementedError(
                f"only the inputs {self.inputs} can change, not tensor {index}"
            )

    def _check_allocated(self) -> None:
        if not self._allocated:
            raise InvalidInput("call allocate_tensors first, and again after a resize")
