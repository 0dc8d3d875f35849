"""The structs of sdk/c/include/aie_plugin.h, field for field."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)

ERROR_SIZE = 512

# numpy's names, in the order of `aie_dtype`.
DTYPES = dict(
    enumerate(
        (
            *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
            *("float16", "float32", "float64", "complex64", "complex128", "bytes", "str"),
        ),
        start=1,
    )
)


class Data(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("length", c_size_t),
        ("id", c_uint64),
        ("parts", c_void_p),
        ("part_count", c_size_t),
    )


class Tensor(Structure):
    _fields_ = (
        ("dtype", c_int),
        ("rank", c_int),
        ("shape", POINTER(c_int64)),
        ("data", Data),
        ("item_size", c_size_t),
    )


class TensorSpec(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int),
        ("rank", c_int),
        ("shape", POINTER(c_int64)),
        ("scale", c_double),
        ("zero_point", c_int64),
    )


class Context(Structure):
    _fields_ = (
        ("engine", c_char_p),
        ("options", Data),
        ("model", c_char_p),
        ("device", c_char_p),
        ("folder", c_char_p),
        ("cache_dir", c_char_p),
        ("service_dir", c_char_p),
        ("threads", c_int),
    )


class Session(Structure):
    _fields_ = (("id", c_uint64), ("uid", c_int64), ("pid", c_int64), ("state", c_void_p))


class Option(Structure):
    _fields_ = (("name", c_char_p), ("number", c_int64))


class Request(Structure):
    _fields_ = (
        ("msg", Data),
        ("session", c_void_p),
        ("id", c_uint64),
        ("operation", c_int64),
        ("option", Option),
    )


class Response(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("length", c_size_t),
        ("host", c_void_p),
        ("error", c_char * ERROR_SIZE),
    )


Alloc = CFUNCTYPE(c_int, c_void_p, c_size_t)
AddTensor = CFUNCTYPE(c_int, POINTER(Data), c_void_p, POINTER(Tensor))
Send = CFUNCTYPE(None, c_void_p, c_int)
Cancelled = CFUNCTYPE(c_bool, c_void_p)


class Host(Structure):
    _fields_ = (
        ("alloc", Alloc),
        ("add_tensor", AddTensor),
        ("send", Send),
        ("cancelled", Cancelled),
    )


class Stream(Structure):
    _fields_ = (("index", c_uint64), ("state", c_void_p), ("ended", c_bool))


_Hook = CFUNCTYPE(c_int, c_void_p, c_void_p)


class Plugin(Structure):
    _fields_ = (
        ("version", c_int64),
        ("algorithm_type", c_int64),
        ("summary", c_char_p),
        ("stateless", c_bool),
        ("concurrency", c_int),
        ("inputs", POINTER(TensorSpec)),
        ("input_count", c_size_t),
        ("outputs", POINTER(TensorSpec)),
        ("output_count", c_size_t),
        ("load", _Hook),
        ("unload", CFUNCTYPE(None)),
        ("prepare", _Hook),
        ("release", CFUNCTYPE(c_int, c_void_p, c_void_p, c_bool)),
        ("sync_process", _Hook),
        ("async_process", _Hook),
        ("set_option", _Hook),
        ("get_option", _Hook),
        ("reset", _Hook),
        ("stream_process", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
        ("stream_close", CFUNCTYPE(None, c_void_p, c_void_p)),
        ("max_streams", c_int),
    )


Entry = CFUNCTYPE(POINTER(Plugin), POINTER(c_char_p))
Size = CFUNCTYPE(c_size_t)
