/* The caller's buffers. An aie_data names its block by an id that is never used again, so a stale
 * copy of one is an error and never another buffer. */
#include <stdatomic.h>

#include "client.h"

enum { SLOT_BITS = 22, MAX_SLOTS = 1 << SLOT_BITS };

struct slot {
    uint64_t id; /* a serial number, and this slot's index in the low bits */
    struct block *block;
    size_t next_unused;
};

static _Atomic uint64_t serial; /* for all clients, so that none takes another's buffer */

static int add_slots(struct memory *memory)
{
    size_t count = memory->slot_count ? 2 * memory->slot_count : 16;
    if (count > MAX_SLOTS)
        return aie__fail(AIE_OUT_OF_MEMORY, "a client can hold at most %d buffers", MAX_SLOTS);
    struct slot *slots = realloc(memory->slots, count * sizeof *slots);
    if (!slots)
        return aie__no_memory();
    for (size_t i = memory->slot_count; i < count; i++)
        slots[i] = (struct slot){.next_unused = i + 1};
    memory->slots = slots;
    memory->slot_count = count;
    return AIE_SUCCESS;
}

int aie__publish(aie_data *dst, aie_client *client, struct block *block)
{
    struct memory *memory = &client->memory;
    size_t index = memory->first_unused, parts = block->parts.count;
    int code = index == memory->slot_count ? add_slots(memory) : AIE_SUCCESS;
    if (!code && parts && !(block->visible_parts = calloc(parts, sizeof(aie_data))))
        code = aie__no_memory();
    if (code) {
        aie__block_drop(client, block);
        return code;
    }
    uint64_t id = ++serial << SLOT_BITS | index;
    memory->first_unused = memory->slots[index].next_unused;
    memory->slots[index] = (struct slot){.id = id, .block = block};
    for (size_t i = 0; i < parts; i++) {
        const struct span *span = &block->parts.spans[i];
        block->visible_parts[i] = (aie_data){span->data, span->length, id, NULL, 0};
    }
    *dst = (aie_data){block->data, block->length, id, block->visible_parts, parts};
    return AIE_SUCCESS;
}

void aie__free_all(aie_client *client)
{
    for (size_t i = 0; i < client->memory.slot_count; i++)
        aie__block_drop(client, client->memory.slots[i].block);
    free(client->memory.slots);
    aie__pool_trim(client, INFINITY);
}

static int find_slot(struct slot **dst, struct memory *memory, uint64_t id)
{
    size_t index = (size_t)(id % MAX_SLOTS);
    if (index >= memory->slot_count || memory->slots[index].id != id) {
        aie__fail(0, "this buffer was freed, or is another client's");
        return AIE_OWNERSHIP_ERROR;
    }
    *dst = &memory->slots[index];
    return AIE_SUCCESS;
}

static bool holds(const char *start, size_t length, const aie_data *data)
{
    size_t offset = (uintptr_t)data->data - (uintptr_t)start;
    return offset <= length && data->length <= length - offset;
}

/* The block that `data` lies in, or NULL for the caller's own memory. */
static int find_block(struct block **dst, aie_client *client, const aie_data *data)
{
    struct slot *slot;
    *dst = NULL;
    if (!data->id)
        return data->data || !data->length ? AIE_SUCCESS : aie__missing("data");
    TRY(find_slot(&slot, &client->memory, data->id));
    const struct payload *parts = &slot->block->parts;
    if (holds(slot->block->data, slot->block->length, data))
        *dst = slot->block;
    for (size_t i = 0; !*dst && i < parts->count; i++)
        if (holds(parts->spans[i].data, parts->spans[i].length, data))
            *dst = parts->spans[i].block;
    if (!*dst)
        return aie__fail(AIE_INVALID_PARAM, "these %zu bytes reach outside their buffer",
                         data->length);
    return AIE_SUCCESS;
}

void aie__payload_drop(aie_client *client, struct payload *payload)
{
    for (size_t i = 0; i < payload->count; i++)
        aie__block_drop(client, payload->spans[i].block);
    free(payload->spans);
    *payload = (struct payload){0};
}

/* Adds a span that a worker can read, or with `private` a copy that it cannot. */
static int add_span(struct payload *dst, aie_client *client, struct span span, bool private)
{
    struct block *copy;
    const struct segment *segment = span.block ? span.block->segment : NULL;
    if (!private && segment && segment->source != CALLERS_SHRINKABLE) {
        span.block->references++;
        dst->spans[dst->count++] = span;
        return AIE_SUCCESS;
    }
    if (private || (!dst->count && span.length <= MAX_INLINE))
        TRY(aie__block_private(&copy, NULL, span.length));
    else
        TRY(aie__block_shared(&copy, client, span.length));
    dst->spans[dst->count++] = (struct span){copy, copy->data, span.length};
    return aie__span_read(copy->data, span);
}

static int gather(struct payload *dst, aie_client *client, const aie_data *src, bool private)
{
    const aie_data empty = {0};
    struct block *block;
    src = src ? src : &empty;
    if (src->part_count >= MAX_PARTS)
        return aie__fail(AIE_INVALID_PARAM, "an input has at most %d parts", MAX_PARTS);
    if (!(dst->spans = malloc((1 + src->part_count) * sizeof *dst->spans)))
        return aie__no_memory();
    for (size_t i = 0; i <= src->part_count; i++) {
        const aie_data *data = i ? &src->parts[i - 1] : src;
        TRY(find_block(&block, client, data));
        TRY(add_span(dst, client, (struct span){block, data->data, data->length}, private));
    }
    return AIE_SUCCESS;
}

int aie__stage(struct payload *dst, aie_client *client, const aie_data *src)
{
    return gather(dst, client, src, false);
}

int aie__snapshot(struct payload *dst, aie_client *client, const aie_data *src)
{
    return gather(dst, client, src, true);
}

int aie__stage_snapshot(struct payload *dst, aie_client *client, const struct payload *snapshot)
{
    if (!(dst->spans = malloc(snapshot->count * sizeof *dst->spans)))
        return aie__no_memory();
    for (size_t i = 0; i < snapshot->count; i++)
        TRY(add_span(dst, client, snapshot->spans[i], false));
    return AIE_SUCCESS;
}

int aie_alloc(aie_data *dst, aie_client *client, size_t length)
{
    struct block *block;
    REQUIRE(dst);
    *dst = (aie_data){0};
    TRY(aie__check_client(client));
    TRY(aie__block_shared(&block, client, length));
    aie__block_count(client, block);
    return aie__publish(dst, client, block);
}

int aie_free(aie_client *client, aie_data *data)
{
    struct slot *slot;
    REQUIRE(data);
    if (!data->id && !data->data)
        return AIE_SUCCESS;
    TRY(aie__check_client(client));
    if (!data->id)
        return aie__fail(AIE_OWNERSHIP_ERROR, "this memory is not a buffer of the library's");
    TRY(find_slot(&slot, &client->memory, data->id));
    struct block *block = slot->block;
    if (data->data != block->data)
        return aie__fail(AIE_OWNERSHIP_ERROR, "this is a part of a buffer; free the whole");
    *slot = (struct slot){.next_unused = client->memory.first_unused};
    client->memory.first_unused = (size_t)(slot - client->memory.slots);
    *data = (aie_data){.id = data->id};
    aie__block_drop(client, block);
    return AIE_SUCCESS;
}

int aie_view(aie_data *dst, const aie_data *src, size_t offset, size_t length)
{
    REQUIRE(dst);
    REQUIRE(src);
    if (!src->data || offset > src->length || length > src->length - offset)
        return aie__fail(AIE_INVALID_PARAM,
                         "%zu bytes at offset %zu are outside this buffer of %zu bytes", length,
                         offset, src->length);
    *dst = (aie_data){(char *)src->data + offset, length, src->id, NULL, 0};
    return AIE_SUCCESS;
}

static bool reads(const struct call *calls, const aie_data *data)
{
    uintptr_t start = (uintptr_t)data->data;
    for (const struct call *call = calls; call; call = call->next) {
        for (size_t i = 0; i < call->input.count; i++) {
            const struct span *span = &call->input.spans[i];
            uintptr_t theirs = (uintptr_t)span->data;
            if (theirs < start + data->length && start < theirs + span->length)
                return true;
        }
    }
    return false;
}

bool aie_is_lent(const aie_client *client, const aie_data *data)
{
    if (!client || !data)
        return false;
    for (const aie_session *session = client->sessions; session; session = session->next)
        if (reads(session->calls, data))
            return true;
    for (const struct link *link = client->links; link; link = link->next)
        if (reads(link->lent, data))
            return true;
    return false;
}

int aie_wait_returned_sync(aie_client *client, const aie_data *data, double timeout)
{
    REQUIRE(data);
    TRY(aie__check_client(client));
    TRY(aie__check_timeout(&timeout, client));
    double until = aie__now() + timeout;
    while (aie_is_lent(client, data) && aie__now() < until)
        aie__turn(&client->loop, until);
    aie__signal_events(client);
    if (aie_is_lent(client, data))
        return aie__fail(AIE_SYNC_MSG_TIMEOUT, "the buffer is still lent after %g s", timeout);
    return AIE_SUCCESS;
}

struct sharing {
    aie_client *client;
    struct payload parts;
};

/* Past the limit on a message's parts, values are copied like any others. */
static int share(bool *shared, void *context, const aie_data *data)
{
    struct sharing *sharing = context;
    struct payload *parts = &sharing->parts;
    struct block *block;
    TRY(find_block(&block, sharing->client, data));
    *shared = block && block->segment && data->length && parts->count + 1 < MAX_PARTS;
    if (!*shared && data->length && block && block->segment && block->segment->source != INFERD)
        return aie__fail(AIE_OUT_OF_MEMORY,
                         "an attached buffer must be among the first %d shared values",
                         MAX_PARTS - 1);
    if (!*shared)
        return AIE_SUCCESS;
    struct span *spans = realloc(parts->spans, (parts->count + 1) * sizeof *spans);
    if (!spans)
        return aie__no_memory();
    parts->spans = spans;
    parts->spans[parts->count++] = (struct span){block, data->data, data->length};
    block->references++;
    return AIE_SUCCESS;
}

int aie_encode(aie_data *dst, aie_client *client, const aie_value *src, size_t count)
{
    REQUIRE(dst);
    *dst = (aie_data){0};
    TRY(aie__check_client(client));
    struct sharing sharing = {.client = client};
    struct encoding encoding = {.share = share, .context = &sharing};
    struct block *block = NULL;
    int code = aie__encoding_plan(&encoding, src, count);
    if (!code && !(code = aie__block_shared(&block, client, encoding.size)))
        aie__encoding_write(block->data, &encoding);
    aie__encoding_free(&encoding);
    if (code) {
        aie__payload_drop(client, &sharing.parts);
        return code;
    }
    block->parts = sharing.parts;
    aie__block_count(client, block);
    return aie__publish(dst, client, block);
}
