#include "message.h"

#include <assert.h>
#include <limits.h>

#include "error.h"

static int append(void *context, const char *bytes, size_t size)
{
    struct packet *packet = context;
    assert(size <= sizeof packet->bytes - packet->size);
    memcpy(packet->bytes + packet->size, bytes, size);
    packet->size += size;
    return 0;
}

static msgpack_packer begin(struct packet *dst, enum tag tag, size_t fields)
{
    msgpack_packer packer = {dst, append};
    dst->size = 0;
    msgpack_pack_array(&packer, 1 + fields);
    msgpack_pack_uint64(&packer, tag);
    return packer;
}

static void pack_numbers(struct packet *dst, enum tag tag, const uint64_t *numbers, size_t count)
{
    msgpack_packer packer = begin(dst, tag, count);
    for (size_t i = 0; i < count; i++)
        msgpack_pack_uint64(&packer, numbers[i]);
}

static void pack_list(msgpack_packer *packer, const uint64_t *numbers, size_t count)
{
    msgpack_pack_array(packer, count);
    for (size_t i = 0; i < count; i++)
        msgpack_pack_uint64(packer, numbers[i]);
}

static void pack_text(msgpack_packer *packer, const char *text)
{
    msgpack_pack_str_with_body(packer, text, strlen(text));
}

void aie__pack_hello(struct packet *dst)
{
    pack_numbers(dst, TAG_HELLO, (uint64_t[]){PROTOCOL}, 1);
}

void aie__pack_buffer_count(struct packet *dst, uint64_t live, uint64_t bytes, uint64_t results)
{
    pack_numbers(dst, TAG_BUFFER_COUNT, (uint64_t[]){live, bytes, results}, results ? 3 : 2);
}

void aie__pack_cancel(struct packet *dst, uint64_t id, bool abandoned)
{
    msgpack_packer packer = begin(dst, TAG_CANCEL, 1 + (size_t)abandoned);
    msgpack_pack_uint64(&packer, id);
    if (abandoned)
        msgpack_pack_true(&packer);
}

void aie__pack_credit(struct packet *dst, uint64_t id, uint64_t taken)
{
    pack_numbers(dst, TAG_CREDIT, (uint64_t[]){id, taken}, 2);
}

void aie__pack_free_no_reuse(struct packet *dst, uint64_t handle)
{
    msgpack_packer packer = begin(dst, TAG_FREE_NO_REUSE, 1);
    pack_list(&packer, &handle, 1);
}

void aie__pack_share(struct packet *dst, uint64_t segment, uint64_t size)
{
    pack_numbers(dst, TAG_SHARE, (uint64_t[]){segment, size}, 2);
}

void aie__pack_tidy(struct packet *dst, const uint64_t *handle, const uint64_t *segment)
{
    msgpack_packer packer = begin(dst, TAG_TIDY, 2);
    pack_list(&packer, handle, handle != NULL);
    pack_list(&packer, segment, segment != NULL);
}

void aie__pack_open(struct packet *dst, uint64_t id, const aie_session_config *config, double clock)
{
    msgpack_packer packer = begin(dst, TAG_OPEN, 7);
    msgpack_pack_uint64(&packer, id);
    if (config->engine) {
        pack_text(&packer, config->engine);
    } else {
        msgpack_pack_array(&packer, 2);
        msgpack_pack_int64(&packer, config->algorithm_type);
        msgpack_pack_int64(&packer, config->algorithm_version);
    }
    pack_text(&packer, "lane");
    msgpack_pack_int64(&packer, config->priority);
    (config->latest_only ? msgpack_pack_true : msgpack_pack_false)(&packer);
    (config->no_poll ? msgpack_pack_false : msgpack_pack_true)(&packer);
    msgpack_pack_double(&packer, clock);
}

void aie__pack_call(struct packet *dst, uint64_t id, enum op op, double deadline, aie_option option,
                    const struct part *parts, size_t count, uint64_t superseded)
{
    msgpack_packer packer = begin(dst, TAG_CALL, superseded ? 7 : 6);
    msgpack_pack_uint64(&packer, id);
    msgpack_pack_uint64(&packer, op);
    msgpack_pack_double(&packer, deadline);
    if (option.name)
        pack_text(&packer, option.name);
    else
        msgpack_pack_int64(&packer, option.number);
    msgpack_pack_array(&packer, count);
    for (const struct part *part = parts; part < parts + count; part++) {
        if (part->bytes)
            msgpack_pack_bin_with_body(&packer, part->bytes, (size_t)part->length);
        else
            pack_list(&packer, (uint64_t[]){part->segment, part->offset, part->length, 0}, 4);
    }
    pack_list(&packer, NULL, 0);
    if (superseded)
        msgpack_pack_uint64(&packer, superseded);
}

static bool parse_failure(struct message *dst, msgpack_zone *zone, msgpack_object failure)
{
    int64_t code;
    if (!aie__scan(zone, failure, "-is", &code, &dst->text))
        return false;
    /* A plugin chooses its codes freely, and none may read as success. */
    dst->code = code && code >= INT_MIN && code <= INT_MAX ? (int)code : AIE_FAILURE;
    return true;
}

static bool parse_parts(struct message *dst, msgpack_zone *zone, msgpack_object_array payload)
{
    dst->count = payload.size;
    dst->parts = aie__zone_alloc(zone, dst->count, sizeof *dst->parts);
    if (!dst->parts || !dst->count || dst->count > MAX_PARTS)
        return false;
    for (size_t i = 0; i < dst->count; i++) {
        msgpack_object item = payload.ptr[i];
        struct part *part = &dst->parts[i];
        *part = (struct part){0};
        if (item.type == MSGPACK_OBJECT_BIN) {
            part->length = item.via.bin.size;
            part->bytes = part->length ? item.via.bin.ptr : "";
        } else if (!aie__scan(zone, item, "uuuu", &part->segment, &part->offset, &part->length,
                              &part->handle)) {
            return false;
        }
    }
    return true;
}

static bool parse_ids(struct message *dst, msgpack_zone *zone, msgpack_object_array ids)
{
    dst->count = ids.size;
    dst->ids = aie__zone_alloc(zone, dst->count, sizeof *dst->ids);
    for (size_t i = 0; dst->ids && i < dst->count; i++) {
        if (ids.ptr[i].type != MSGPACK_OBJECT_POSITIVE_INTEGER)
            return false;
        dst->ids[i] = ids.ptr[i].via.u64;
    }
    return dst->ids;
}

static bool parse_fields(struct message *dst, msgpack_zone *zone, msgpack_object all)
{
    msgpack_object_array list;
    msgpack_object failure;
    switch (dst->tag) {
    case TAG_REPLY:
        return aie__scan(zone, all, "-uao", &dst->id, &list, &failure) &&
               (failure.type == MSGPACK_OBJECT_NIL ? parse_parts(dst, zone, list)
                                                   : parse_failure(dst, zone, failure));
    case TAG_CHUNK:
        return aie__scan(zone, all, "-ua", &dst->id, &list) && parse_parts(dst, zone, list);
    case TAG_TIDY:
        return aie__scan(zone, all, "--a", &list) && parse_ids(dst, zone, list);
    case TAG_SHARE:
        return aie__scan(zone, all, "-uu", &dst->id, &dst->size);
    case TAG_BYE:
        return aie__scan(zone, all, "-s", &dst->text);
    case TAG_REFUSED:
        return aie__scan(zone, all, "-uo", &dst->id, &failure) && parse_failure(dst, zone, failure);
    case TAG_OPENED:
        return aie__scan(zone, all, "-us--u-o", &dst->id, &dst->engine, &dst->max_in_flight,
                         &dst->info);
    case TAG_LOST:
        return aie__scan(zone, all, "-assbuu", &list, &dst->engine, &dst->text, &dst->died,
                         &dst->running_session, &dst->running_call) &&
               parse_ids(dst, zone, list);
    case TAG_WELCOME:
    case TAG_COUNT_BUFFERS:
        return true;
    default:
        return false;
    }
}

int aie__parse(struct message *dst, msgpack_zone *zone, const void *bytes, size_t size)
{
    msgpack_object all;
    uint64_t tag;
    *dst = (struct message){0};
    if (aie__unpack(&all, zone, bytes, size) && aie__scan(zone, all, "u", &tag) && tag < 256) {
        dst->tag = (enum tag)tag;
        if (parse_fields(dst, zone, all))
            return AIE_SUCCESS;
    }
    return aie__fail(AIE_PROTOCOL_ERROR, "malformed message of %zu bytes with tag %d", size,
                     (int)dst->tag);
}

static bool parse_spec(aie_tensor_spec *dst, msgpack_zone *zone, msgpack_object spec)
{
    const char *dtype;
    msgpack_object shape, scale;
    *dst = (aie_tensor_spec){.rank = -1};
    if (!aie__scan(zone, spec, "ssooi", &dst->name, &dtype, &shape, &scale, &dst->zero_point))
        return false;
    for (aie_dtype each = AIE_BOOL; each <= AIE_UTF32; each++)
        if (!strcmp(dtype, aie__dtypes[each].name))
            dst->dtype = each;
    if (shape.type == MSGPACK_OBJECT_ARRAY) {
        int64_t *sizes = aie__zone_alloc(zone, shape.via.array.size, sizeof *sizes);
        if (!sizes)
            return false;
        dst->shape = sizes;
        dst->rank = (int)shape.via.array.size;
        for (int i = 0; i < dst->rank; i++)
            if (!aie__integer(&sizes[i], shape.via.array.ptr[i]))
                sizes[i] = -1;
    }
    return aie__real(&dst->scale, scale) || scale.type == MSGPACK_OBJECT_NIL;
}

static bool parse_specs(const aie_tensor_spec **dst, size_t *count, msgpack_zone *zone,
                        msgpack_object_array list)
{
    aie_tensor_spec *specs = aie__zone_alloc(zone, list.size, sizeof *specs);
    *dst = specs;
    *count = list.size;
    for (size_t i = 0; specs && i < list.size; i++)
        if (!parse_spec(&specs[i], zone, list.ptr[i]))
            return false;
    return specs;
}

int aie__parse_info(aie_engine_info *dst, msgpack_zone *zone, msgpack_object info)
{
    msgpack_object_array inputs, outputs;
    if (aie__scan(zone, info, "sibbaas", &dst->plugin, &dst->version, &dst->stateless,
                  &dst->asynchronous, &inputs, &outputs, &dst->backend) &&
        parse_specs(&dst->inputs, &dst->input_count, zone, inputs) &&
        parse_specs(&dst->outputs, &dst->output_count, zone, outputs))
        return AIE_SUCCESS;
    return aie__fail(AIE_PROTOCOL_ERROR, "the engine's description is malformed");
}

int aie__check_name(const char *name, const char *what)
{
    if (!name || aie__characters(name, strlen(name)) <= MAX_NAME)
        return AIE_SUCCESS;
    return aie__fail(AIE_INVALID_PARAM, "%s's name is UTF-8 of at most %d characters", what,
                     MAX_NAME);
}
