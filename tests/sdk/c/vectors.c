/* The vectors of docs/protocol.md. Each argument is a name, and the next its bytes in hex. */
#include "check.h"

#include "../../../sdk/c/src/message.h"

static unsigned char bytes[1024];
static size_t size, seen;
static struct packet packet;
static struct message message;
static msgpack_zone *zone;

static void look_up(const char *name)
{
    char **at = arguments;
    while (*at && strcmp(*at, name))
        at += 2;
    CHECK(*at);
    for (size = 0; sscanf(at[1] + 2 * size, "%2hhx", &bytes[size]) == 1; size++)
        continue;
    seen++;
}

static bool packed(const char *name)
{
    look_up(name);
    return packet.size == size && !memcmp(packet.bytes, bytes, size);
}

static bool parses(const char *name, enum tag tag)
{
    look_up(name);
    for (size_t cut = 0; cut < size; cut++)
        FAILS(AIE_PROTOCOL_ERROR, "malformed", aie__parse(&message, zone, bytes, cut));
    OK(aie__parse(&message, zone, bytes, size));
    return message.tag == tag;
}

static bool encodes(const char *name, const aie_value *values, size_t count)
{
    OK(aie_encoded_size(&packet.size, values, count));
    OK(aie_encode_into(packet.bytes, packet.size, values, count));
    return packed(name);
}

/* The vectors leave out the clock, which is the last field. */
static void pack_open(uint64_t id, aie_session_config config)
{
    aie__pack_open(&packet, id, &config, 2.5);
    packet.bytes[0]--;
    packet.size -= 9;
    CHECK(!memcmp(packet.bytes + packet.size, "\xcb\x40\x04\0\0\0\0\0\0", 9));
}

static void check_sent(void)
{
    aie__pack_hello(&packet);
    CHECK(packed("hello"));
    pack_open(1, (aie_session_config){.engine = "kws"});
    CHECK(packed("open"));
    pack_open(2, (aie_session_config){NULL, 7, 3, -100, true, .no_poll = true});
    CHECK(packed("open_algorithm"));
    aie__pack_buffer_count(&packet, 2, 70000, 0);
    CHECK(packed("buffer_count"));
    aie__pack_call(&packet, 1, OP_PREPARE, 2.5, (aie_option){0}, &(struct part){.bytes = ""}, 1, 0);
    CHECK(packed("prepare"));
    struct part parts[] = {{"hi", .length = 2}, {NULL, 4, 128, 65536, 0}, {"\1", .length = 1}};
    aie__pack_call(&packet, 300, OP_PROCESS, 1024.125, (aie_option){NULL, -1}, parts, 2, 0);
    CHECK(packed("process"));
    aie__pack_call(&packet, 3, OP_SET_OPTION, 2.5, (aie_option){"größe", 0}, parts + 2, 1, 0);
    CHECK(packed("set_option"));
    aie__pack_cancel(&packet, 300, false);
    CHECK(packed("cancel"));
    aie__pack_share(&packet, 4, 131072);
    CHECK(packed("share"));
    aie__pack_tidy(&packet, &(uint64_t){9}, NULL);
    CHECK(packed("free"));
    aie__pack_tidy(&packet, NULL, &(uint64_t){4});
    CHECK(packed("retire"));
}

static void check_opened(void)
{
    aie_engine_info info;
    CHECK(parses("opened", TAG_OPENED) && message.id == 1 && message.max_in_flight == 64);
    OK(aie__parse_info(&info, zone, message.info));
    CHECK(!strcmp(message.engine, "kws") && !strcmp(info.plugin, "model") && info.version == 1);
    CHECK(info.stateless && !info.asynchronous && !strcmp(info.backend, "litert"));
    const aie_tensor_spec *x = info.inputs, *y = info.outputs;
    CHECK(info.input_count == 1 && !strcmp(x->name, "x") && x->dtype == AIE_INT8 && x->rank == 2);
    CHECK(x->shape[0] == -1 && x->shape[1] == 49 && x->scale == 0.5 && x->zero_point == -3);
    CHECK(info.output_count == 1 && y->dtype == AIE_FLOAT32 && y->rank == -1 && y->scale == 0);
}

static void check_received(void)
{
    CHECK(parses("welcome", TAG_WELCOME) && parses("count_buffers", TAG_COUNT_BUFFERS));
    CHECK(parses("refused", TAG_REFUSED) && message.id == 0 && message.code == 1806);
    CHECK(!strcmp(message.text, "the client speaks protocol 2 and the service 1"));
    CHECK(parses("lost", TAG_LOST) && message.count == 2 && message.ids[1] == 2 && message.died);
    CHECK(message.running_session == 2 && message.running_call == 300);
    CHECK(!strcmp(message.engine, "kws") && !strcmp(message.text, "was killed by SIGSEGV"));
    CHECK(parses("reply", TAG_REPLY) && message.id == 300 && !message.code && message.count == 2);
    const struct part *first = message.parts, *second = first + 1;
    CHECK(first->length == 2 && !memcmp(first->bytes, "ok", 2) && !second->bytes);
    CHECK(second->segment == 1 && second->offset == 64 && second->length == 5000);
    CHECK(second->handle == 9);
    CHECK(parses("failure", TAG_REPLY) && message.code == 1700 && !strcmp(message.text, "no"));
    CHECK(parses("bye", TAG_BYE) && !strcmp(message.text, "reload"));
    /* Workers send these two as well. */
    CHECK(parses("share", TAG_SHARE) && message.id == 4 && message.size == 131072);
    CHECK(parses("retire", TAG_TIDY) && message.count == 1 && message.ids[0] == 4);
    seen -= 2;
}

static void check_values(void)
{
    CHECK(encodes("nothing", NULL, 0));
    aie_value pair[] = {{AIE_TEXT, .bytes = aie_bytes("k", 1)}, {AIE_INTEGER, .integer = 300}};
    aie_value list[] = {{AIE_INTEGER, .integer = 1}, {AIE_MAP, .list = {pair, 2}}};
    aie_value plain[] = {{.kind = AIE_NIL},
                         {AIE_BOOLEAN, .boolean = true},
                         {AIE_INTEGER, .integer = -2},
                         {AIE_REAL, .real = 0.5},
                         {AIE_TEXT, .bytes = aie_bytes("é", 2)},
                         {AIE_BYTES, .bytes = aie_bytes("", 1)},
                         {AIE_LIST, .list = {list, 2}}};
    CHECK(encodes("plain", plain, COUNT(plain)));
    aie_data row = aie_bytes((int16_t[]){1, -2, 3}, 6), one = aie_bytes(&(float){1.5f}, 4);
    aie_value tensors[] = {{AIE_TENSOR, .tensor = {AIE_INT16, 2, (int64_t[]){1, 3}, row, 0}},
                           {AIE_TENSOR, .tensor = {AIE_FLOAT32, 0, NULL, one, 0}}};
    CHECK(encodes("tensors", tensors, COUNT(tensors)));
}

CASE(vectors)
{
    zone = msgpack_zone_new(512);
    check_sent();
    check_opened();
    check_received();
    check_values();
    msgpack_zone_free(zone);
    printf("%zu", seen);
}
