#include <stdio.h>

#include "codec.h"
#include "error.h"

const struct dtype aie__dtypes[DTYPES] = {
    [AIE_BOOL] = {"bool", 'b', 1},
    [AIE_INT8] = {"int8", 'i', 1},
    [AIE_INT16] = {"int16", 'i', 2},
    [AIE_INT32] = {"int32", 'i', 4},
    [AIE_INT64] = {"int64", 'i', 8},
    [AIE_UINT8] = {"uint8", 'u', 1},
    [AIE_UINT16] = {"uint16", 'u', 2},
    [AIE_UINT32] = {"uint32", 'u', 4},
    [AIE_UINT64] = {"uint64", 'u', 8},
    [AIE_FLOAT16] = {"float16", 'f', 2},
    [AIE_FLOAT32] = {"float32", 'f', 4},
    [AIE_FLOAT64] = {"float64", 'f', 8},
    [AIE_COMPLEX64] = {"complex64", 'c', 8},
    [AIE_COMPLEX128] = {"complex128", 'c', 16},
    [AIE_CHARS] = {"bytes", 'S', 1},
    [AIE_UTF32] = {"str", 'U', 4},
};

int aie__tensor_size(size_t *size, const int64_t *shape, int rank, size_t item_size)
{
    *size = item_size;
    for (int i = 0; i < rank; i++) {
        if (shape[i] < 0)
            return aie__fail(AIE_INVALID_PARAM, "dimension %d of a tensor is negative", i);
        if (__builtin_mul_overflow(*size, shape[i], size))
            return aie__fail(AIE_INVALID_PARAM, "a tensor's shape is larger than any memory");
    }
    return AIE_SUCCESS;
}

int aie__check_header(size_t size)
{
    if (size <= MAX_HEADER)
        return AIE_SUCCESS;
    return aie__fail(AIE_OUT_OF_MEMORY,
                     "lists, maps and short values take more than %d bytes, which is the limit "
                     "in C; put bulk data in tensors",
                     MAX_HEADER);
}

int aie__too_deep(void)
{
    return aie__fail(AIE_INVALID_PARAM,
                     "values are nested more than %d deep, which is the limit in C", MAX_DEPTH);
}

/* msgpack-c's packers return what their writer does, which here is a code. */
static int append(void *buffer, const char *bytes, size_t size)
{
    return size && msgpack_sbuffer_write(buffer, bytes, size) ? aie__no_memory() : AIE_SUCCESS;
}

static int pack_form(msgpack_sbuffer *form, const aie_tensor *tensor)
{
    const struct dtype *dtype = &aie__dtypes[tensor->dtype];
    size_t number = tensor->item_size / (is_string(tensor->dtype) ? dtype->size : 1);
    char name[24];
    snprintf(name, sizeof name, "%c%c%zu", dtype->size > 1 ? '<' : '|', dtype->letter, number);
    msgpack_packer packer = {form, append};
    TRY(msgpack_pack_array(&packer, 2));
    TRY(msgpack_pack_str_with_body(&packer, name, strlen(name)));
    TRY(msgpack_pack_array(&packer, (size_t)tensor->rank));
    for (int i = 0; i < tensor->rank; i++)
        TRY(msgpack_pack_int64(&packer, tensor->shape[i]));
    return AIE_SUCCESS;
}

static int describe_blob(struct encoding *encoding, enum extension code, const aie_tensor *tensor)
{
    bool shared = false;
    if (encoding->share && (code == EXT_ARRAY || code == EXT_BUFFER))
        TRY(encoding->share(&shared, encoding->context, &tensor->data));
    if (shared)
        code = code == EXT_ARRAY ? EXT_SHARED_ARRAY : EXT_SHARED_BUFFER;
    else
        TRY(append(&encoding->blobs, (const char *)&tensor->data, sizeof tensor->data));
    msgpack_packer packer = {&encoding->header, append};
    msgpack_sbuffer form = {0};
    int failed = pack_form(&form, tensor);
    if (!failed)
        failed = msgpack_pack_ext_with_body(&packer, form.data, form.size, (int8_t)code);
    msgpack_sbuffer_destroy(&form);
    return failed;
}

static int describe_tensor(struct encoding *encoding, aie_tensor tensor)
{
    if (tensor.dtype <= AIE_DTYPE_UNKNOWN || tensor.dtype > AIE_UTF32)
        return aie__fail(AIE_INVALID_PARAM, "%d is not an aie_dtype", (int)tensor.dtype);
    if (tensor.rank < 0 || tensor.rank > MAX_RANK)
        return aie__fail(AIE_INVALID_PARAM, "a rank is 0 to %d, not %d", MAX_RANK, tensor.rank);
    if (tensor.rank)
        REQUIRE(tensor.shape);
    const struct dtype *dtype = &aie__dtypes[tensor.dtype];
    if (!is_string(tensor.dtype))
        tensor.item_size = dtype->size;
    else if (!tensor.item_size || tensor.item_size % dtype->size)
        return aie__fail(AIE_INVALID_PARAM, "a tensor of %s cannot have an item_size of %zu",
                         dtype->name, tensor.item_size);
    size_t size;
    TRY(aie__tensor_size(&size, tensor.shape, tensor.rank, tensor.item_size));
    if (size != tensor.data.length)
        return aie__fail(AIE_INVALID_PARAM, "a %s tensor of this shape takes %zu bytes, not %zu",
                         dtype->name, size, tensor.data.length);
    if (size)
        REQUIRE(tensor.data.data);
    return describe_blob(encoding, EXT_ARRAY, &tensor);
}

static int describe_bytes(struct encoding *encoding, aie_kind kind, aie_data bytes)
{
    msgpack_packer packer = {&encoding->header, append};
    if (bytes.length)
        REQUIRE(bytes.data);
    if (bytes.part_count)
        return aie__fail(AIE_INVALID_PARAM,
                         "cannot encode a buffer whose own values refer to other buffers");
    if (kind == AIE_TEXT && aie__characters(bytes.data, bytes.length) == SIZE_MAX)
        return aie__fail(AIE_INVALID_PARAM, "cannot encode text that is not UTF-8");
    if (kind == AIE_TEXT && bytes.length <= MAX_INLINE)
        return msgpack_pack_str_with_body(&packer, bytes.data, bytes.length);
    if (kind == AIE_BYTES && bytes.length <= MAX_INLINE)
        return msgpack_pack_bin_with_body(&packer, bytes.data, bytes.length);
    int64_t length = (int64_t)bytes.length;
    enum extension code = kind == AIE_TEXT ? EXT_TEXT : kind == AIE_BYTES ? EXT_BYTES : EXT_BUFFER;
    return describe_blob(encoding, code, &(aie_tensor){AIE_UINT8, 1, &length, bytes, 1});
}

static int describe(struct encoding *encoding, const aie_value *value, int depth);

static int describe_items(struct encoding *encoding, aie_kind kind, aie_list list, int depth)
{
    msgpack_packer packer = {&encoding->header, append};
    if (depth > MAX_DEPTH)
        return aie__too_deep();
    if (list.count)
        REQUIRE(list.items);
    if (kind == AIE_MAP && list.count % 2)
        return aie__fail(AIE_INVALID_PARAM, "a map's last key has no value");
    TRY(kind == AIE_MAP ? msgpack_pack_map(&packer, list.count / 2)
                        : msgpack_pack_array(&packer, list.count));
    for (size_t i = 0; i < list.count; i++) {
        const aie_value *item = &list.items[i];
        if (kind == AIE_MAP && i % 2 == 0 &&
            (item->kind > AIE_BYTES || (item->kind >= AIE_TEXT && item->bytes.length > MAX_INLINE)))
            return aie__fail(AIE_INVALID_PARAM, "a map's keys are numbers or short strings");
        TRY(describe(encoding, item, depth));
        TRY(aie__check_header(encoding->header.size));
    }
    return AIE_SUCCESS;
}

static int describe(struct encoding *encoding, const aie_value *value, int depth)
{
    msgpack_packer packer = {&encoding->header, append};
    switch (value->kind) {
    case AIE_NIL:
        return msgpack_pack_nil(&packer);
    case AIE_BOOLEAN:
        return value->boolean ? msgpack_pack_true(&packer) : msgpack_pack_false(&packer);
    case AIE_INTEGER:
        return msgpack_pack_int64(&packer, value->integer);
    case AIE_REAL:
        return msgpack_pack_double(&packer, value->real);
    case AIE_TEXT:
    case AIE_BYTES:
    case AIE_BUFFER:
        return describe_bytes(encoding, value->kind, value->bytes);
    case AIE_TENSOR:
        return describe_tensor(encoding, value->tensor);
    case AIE_LIST:
    case AIE_MAP:
        return describe_items(encoding, value->kind, value->list, depth + 1);
    }
    return aie__fail(AIE_INVALID_PARAM, "%d is not an aie_kind", (int)value->kind);
}

int aie__encoding_plan(struct encoding *encoding, const aie_value *values, size_t count)
{
    TRY(describe_items(encoding, AIE_LIST, (aie_list){values, count}, 0));
    const aie_data *blobs = (const void *)encoding->blobs.data;
    encoding->size = CODEC_PREFIX + encoding->header.size;
    for (size_t i = 0; i < encoding->blobs.size / sizeof *blobs; i++) {
        if (blobs[i].length > PTRDIFF_MAX || encoding->size > PTRDIFF_MAX - blobs[i].length)
            return aie__fail(AIE_INVALID_PARAM, "these values are larger than any memory");
        encoding->size = round_up(encoding->size, ALIGNMENT) + blobs[i].length;
    }
    return AIE_SUCCESS;
}

void aie__encoding_write(void *dst, const struct encoding *encoding)
{
    char *out = dst;
    uint32_t header_size = (uint32_t)encoding->header.size;
    memcpy(out, CODEC_MAGIC, 4);
    memcpy(out + 4, &header_size, 4);
    memcpy(out + CODEC_PREFIX, encoding->header.data, header_size);
    const aie_data *blobs = (const void *)encoding->blobs.data;
    size_t end = CODEC_PREFIX + header_size;
    for (size_t i = 0; i < encoding->blobs.size / sizeof *blobs; i++) {
        size_t start = round_up(end, ALIGNMENT);
        memset(out + end, 0, start - end);
        if (blobs[i].length)
            memcpy(out + start, blobs[i].data, blobs[i].length);
        end = start + blobs[i].length;
    }
}

void aie__encoding_free(struct encoding *encoding)
{
    msgpack_sbuffer_destroy(&encoding->header);
    msgpack_sbuffer_destroy(&encoding->blobs);
}

int aie_encoded_size(size_t *size, const aie_value *src, size_t count)
{
    REQUIRE(size);
    struct encoding encoding = {0};
    int code = aie__encoding_plan(&encoding, src, count);
    *size = code ? 0 : encoding.size;
    aie__encoding_free(&encoding);
    return code;
}

int aie_encode_into(void *dst, size_t size, const aie_value *src, size_t count)
{
    REQUIRE(dst);
    struct encoding encoding = {0};
    int code = aie__encoding_plan(&encoding, src, count);
    if (!code && size != encoding.size)
        code = aie__fail(AIE_INVALID_PARAM, "these values take %zu bytes, not the %zu given",
                         encoding.size, size);
    if (!code)
        aie__encoding_write(dst, &encoding);
    aie__encoding_free(&encoding);
    return code;
}
