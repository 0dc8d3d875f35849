/* A plugin decodes what any client sent, so nothing here trusts the bytes. */
#include "codec.h"
#include "error.h"

struct reader {
    msgpack_zone *zone;
    const aie_data *src;
    size_t used;
    size_t parts_used;
};

static int damaged(const char *how)
{
    return aie__fail(AIE_INVALID_PARAM, "the encoded values are damaged: %s", how);
}

static int copy(aie_data *dst, struct reader *reader, const char *bytes, size_t length)
{
    *dst = aie_bytes(aie__zone_text(reader->zone, bytes, length), length);
    return dst->data ? AIE_SUCCESS : aie__no_memory();
}

static int copy_text(aie_data *dst, struct reader *reader, const char *text, size_t length)
{
    TRY(copy(dst, reader, text, length));
    bool valid = aie__characters(dst->data, length) != SIZE_MAX;
    return valid ? AIE_SUCCESS : damaged("text is not UTF-8");
}

/* From a name such as "<f4". */
static int parse_dtype(aie_tensor *tensor, const char *name)
{
    size_t length = strlen(name);
    if (length >= 3 && length <= 10 && name[2] != '0' &&
        strspn(name + 2, "0123456789") == length - 2) {
        size_t number = strtoul(name + 2, NULL, 10);
        for (aie_dtype each = AIE_BOOL; each <= AIE_UTF32; each++) {
            const struct dtype *dtype = &aie__dtypes[each];
            if (name[1] == dtype->letter && strchr(dtype->size > 1 ? "<>" : "|", name[0]) &&
                (is_string(each) || number == dtype->size)) {
                tensor->dtype = each;
                tensor->item_size = is_string(each) ? number * dtype->size : number;
                return AIE_SUCCESS;
            }
        }
    }
    return damaged("an array has no known type");
}

static int next_blob(aie_data *dst, struct reader *reader, size_t size)
{
    size_t start = round_up(reader->used, ALIGNMENT), length = reader->src->length;
    if (start > length || size > length - start)
        return aie__fail(AIE_INVALID_PARAM, "the encoded values need more than the %zu bytes given",
                         length);
    reader->used = start + size;
    *dst = (aie_data){(char *)reader->src->data + start, size, reader->src->id, NULL, 0};
    return AIE_SUCCESS;
}

static int next_shared(aie_data *dst, struct reader *reader, size_t size)
{
    const aie_data *src = reader->src;
    if (reader->parts_used == src->part_count || src->parts[reader->parts_used].length != size)
        return aie__fail(AIE_INVALID_PARAM,
                         "an encoded value refers to a shared buffer of %zu bytes that did not "
                         "come with it: pass the aie_data itself, not a copy of its bytes",
                         size);
    *dst = src->parts[reader->parts_used++];
    return AIE_SUCCESS;
}

/* Items that C cannot read where they lie are copied. */
static int make_native(aie_tensor *tensor, struct reader *reader, bool big_endian)
{
    const struct dtype *dtype = &aie__dtypes[tensor->dtype];
    size_t word = dtype->letter == 'c' ? dtype->size / 2 : dtype->size;
    const char *from = tensor->data.data;
    if (!big_endian && (uintptr_t)from % word == 0)
        return AIE_SUCCESS;
    char *to = aie__zone_alloc(reader->zone, tensor->data.length, 1);
    if (!to)
        return aie__no_memory();
    for (size_t i = 0; i < tensor->data.length; i++)
        to[i] = from[big_endian ? i ^ (word - 1) : i];
    tensor->data = aie_bytes(to, tensor->data.length);
    return AIE_SUCCESS;
}

static int restore_extension(aie_value *dst, struct reader *reader, msgpack_object_ext extension)
{
    msgpack_object form;
    msgpack_object_array sizes;
    const char *name;
    if (extension.type < EXT_ARRAY || extension.type > EXT_SHARED_BUFFER)
        return damaged("an extension has no known type");
    if (extension.size > 512 || !aie__unpack(&form, reader->zone, extension.ptr, extension.size) ||
        !aie__scan(reader->zone, form, "sa", &name, &sizes) || sizes.size > MAX_RANK)
        return damaged("an extension is not a type and a shape");
    int64_t *shape = aie__zone_alloc(reader->zone, sizes.size, sizeof *shape);
    if (!shape)
        return aie__no_memory();
    for (size_t i = 0; i < sizes.size; i++)
        if (!aie__integer(&shape[i], sizes.ptr[i]))
            return damaged("a dimension is not a number");
    aie_tensor tensor = {.rank = (int)sizes.size, .shape = shape};
    size_t size;
    TRY(parse_dtype(&tensor, name));
    TRY(aie__tensor_size(&size, shape, tensor.rank, tensor.item_size));
    TRY((extension.type > EXT_TEXT ? next_shared : next_blob)(&tensor.data, reader, size));
    switch (extension.type) {
    case EXT_TEXT:
        dst->kind = AIE_TEXT;
        return copy_text(&dst->bytes, reader, tensor.data.data, size);
    case EXT_BYTES:
    case EXT_BUFFER:
    case EXT_SHARED_BUFFER:
        dst->kind = extension.type == EXT_BYTES ? AIE_BYTES : AIE_BUFFER;
        dst->bytes = tensor.data;
        return AIE_SUCCESS;
    default:
        dst->kind = AIE_TENSOR;
        dst->tensor = tensor;
        return make_native(&dst->tensor, reader, name[0] == '>');
    }
}

static int restore(aie_value *dst, struct reader *reader, msgpack_object object, int depth);

static int restore_items(aie_value *dst, struct reader *reader, msgpack_object object, int depth)
{
    if (depth > MAX_DEPTH)
        return aie__too_deep();
    bool is_map = object.type == MSGPACK_OBJECT_MAP;
    size_t count = is_map ? 2 * (size_t)object.via.map.size : object.via.array.size;
    aie_value *items = aie__zone_alloc(reader->zone, count, sizeof *items);
    if (!items)
        return aie__no_memory();
    *dst = (aie_value){.kind = is_map ? AIE_MAP : AIE_LIST, .list = {items, count}};
    for (size_t i = 0; i < count; i++) {
        msgpack_object item = !is_map ? object.via.array.ptr[i]
                              : i % 2 ? object.via.map.ptr[i / 2].val
                                      : object.via.map.ptr[i / 2].key;
        TRY(restore(&items[i], reader, item, depth + 1));
    }
    return AIE_SUCCESS;
}

static int restore(aie_value *dst, struct reader *reader, msgpack_object object, int depth)
{
    *dst = (aie_value){.kind = AIE_NIL};
    switch (object.type) {
    case MSGPACK_OBJECT_NIL:
        break;
    case MSGPACK_OBJECT_BOOLEAN:
        *dst = (aie_value){.kind = AIE_BOOLEAN, .boolean = object.via.boolean};
        break;
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        dst->kind = AIE_INTEGER;
        if (!aie__integer(&dst->integer, object))
            return aie__fail(AIE_INVALID_PARAM, "an encoded integer does not fit in int64_t");
        break;
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        *dst = (aie_value){.kind = AIE_REAL, .real = object.via.f64};
        break;
    case MSGPACK_OBJECT_STR:
        dst->kind = AIE_TEXT;
        return copy_text(&dst->bytes, reader, object.via.str.ptr, object.via.str.size);
    case MSGPACK_OBJECT_BIN:
        dst->kind = AIE_BYTES;
        return copy(&dst->bytes, reader, object.via.bin.ptr, object.via.bin.size);
    case MSGPACK_OBJECT_EXT:
        return restore_extension(dst, reader, object.via.ext);
    case MSGPACK_OBJECT_ARRAY:
    case MSGPACK_OBJECT_MAP:
        return restore_items(dst, reader, object, depth);
    }
    return AIE_SUCCESS;
}

static int restore_all(aie_value *dst, struct reader *reader)
{
    const char *bytes = reader->src->data;
    size_t length = reader->src->length;
    uint32_t size;
    if (!bytes || length < CODEC_PREFIX || memcmp(bytes, CODEC_MAGIC, 4))
        return aie__fail(AIE_INVALID_PARAM, "these %zu bytes are not encoded values", length);
    memcpy(&size, bytes + 4, 4);
    if (size > length - CODEC_PREFIX)
        return damaged("the header is longer than the buffer");
    TRY(aie__check_header(size));
    reader->used = CODEC_PREFIX + size;
    /* A copy, because the sender can change shared memory while the parser is in it. */
    aie_data header;
    msgpack_object list;
    TRY(copy(&header, reader, bytes + CODEC_PREFIX, size));
    if (!aie__unpack(&list, reader->zone, header.data, size) || list.type != MSGPACK_OBJECT_ARRAY)
        return aie__fail(AIE_INVALID_PARAM,
                         "the encoded values are damaged, or nested more than %d deep", MAX_DEPTH);
    TRY(restore_items(dst, reader, list, 0));
    if (reader->used != length)
        return aie__fail(AIE_INVALID_PARAM, "the encoded values take %zu bytes, not the %zu given",
                         reader->used, length);
    return AIE_SUCCESS;
}

int aie_decode(aie_values *dst, const aie_data *src)
{
    REQUIRE(dst);
    *dst = (aie_values){0};
    REQUIRE(src);
    struct reader reader = {.zone = msgpack_zone_new(1024), .src = src};
    if (!reader.zone)
        return aie__no_memory();
    aie_value all = {0};
    int code = restore_all(&all, &reader);
    if (code)
        msgpack_zone_free(reader.zone);
    else
        *dst = (aie_values){all.list.items, all.list.count, reader.zone};
    return code;
}

void aie_values_free(aie_values *values)
{
    if (values && values->memory) {
        msgpack_zone_free(values->memory);
        *values = (aie_values){0};
    }
}

const aie_value *aie_map_get(const aie_value *map, const char *key)
{
    if (!map || !key || map->kind != AIE_MAP)
        return NULL;
    size_t length = strlen(key);
    for (size_t i = 0; i + 1 < map->list.count; i += 2) {
        const aie_value *each = &map->list.items[i];
        if (each->kind == AIE_TEXT && each->bytes.length == length &&
            (!length || !memcmp(each->bytes.data, key, length)))
            return each + 1;
    }
    return NULL;
}
