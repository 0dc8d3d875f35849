"""Legal operations. `api` is `inferd.sdk.npu` or Vela's own module: the same lines suit both."""

SHAPE = (8, 8, 32)


def assign(target, **fields):
    for name, value in fields.items():
        setattr(target, name, value)
    return target


def feature_map(api, address, shape=SHAPE, dtype="INT8", layout="NHWC", scale=0.5, zero_point=0):
    return assign(
        api.NpuFeatureMap(),
        data_type=api.NpuDataType[dtype],
        region=1,
        shape=api.NpuShape3D(*shape),
        tiles=api.NpuTileBox(shape[0], shape[0], shape[1], [address, 0, 0, 0]),
        quantization=api.NpuQuantization(scale, zero_point),
        layout=api.NpuLayout[layout],
    )


def _window(api, op, **fields):
    ifm, ofm = feature_map(api, 0), feature_map(api, 0x10000)
    assign(op, ifm=ifm, ofm=ofm, kernel=api.NpuKernel(3, 3), padding=api.NpuPadding(1, 1, 1, 1))
    return assign(op, **fields)


def convolution(api, cores=1, depthwise=False, **fields):
    op = api.NpuConvDepthWiseOperation() if depthwise else api.NpuConv2DOperation()
    op.weights = [api.NpuAddressRange(0, 0x10000 * core, 4096) for core in range(cores)]
    op.biases = [api.NpuAddressRange(0, 0x20000 + 0x1000 * core, 320) for core in range(cores)]
    return _window(api, op, **{"block_config": api.NpuShape3D(2, 2, 16), **fields})


def pooling(api, kind="MAX", **fields):
    return _window(api, api.NpuPoolingOperation(api.NpuPoolingOp[kind]), **fields)


def elementwise(api, kind="ADD", **fields):
    op = api.NpuElementWiseOperation(api.NpuElementWiseOp[kind])
    op.ifm, op.ofm = feature_map(api, 0), feature_map(api, 0x10000)
    if kind not in ("ABS", "LRELU", "CLZ"):
        op.ifm2 = feature_map(api, 0x8000)
    return assign(op, **fields)


def dma(api, src=(0, 0, 256), dest=(1, 0, 256), **fields):
    op = api.NpuDmaOperation(api.NpuAddressRange(*src), api.NpuAddressRange(*dest))
    return assign(op, **fields)
