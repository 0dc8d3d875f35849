"""Builds ONNX models."""

import onnx
from onnx import parser


def build(text, opset=18):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> {text}')


def save(path, text, opset=18):
    onnx.save(build(text, opset), path)
    return path
