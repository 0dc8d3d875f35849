/* One end of a session: messages in order, and the segments that they name. */
#include <inttypes.h>
#include <unistd.h>

#include "client.h"

static struct segment **find_theirs(struct link *link, uint64_t id)
{
    struct segment **at = &link->theirs;
    while (*at && (*at)->their_id != id)
        at = &(*at)->next;
    return at;
}

static void forget(struct link *link, struct segment **at)
{
    struct segment *segment = *at;
    *at = segment->next;
    segment->origin = NULL;
    aie__segment_drop(link->client, segment);
}

static int not_shared(uint64_t segment)
{
    aie__fail(0, "a message names segment %" PRIu64 ", which was not shared", segment);
    return AIE_PROTOCOL_ERROR;
}

static int on_share(struct link *link, const struct message *share, int fd)
{
    struct segment **end = find_theirs(link, share->id);
    if (fd < 0)
        return aie__no_descriptor();
    if (*end) {
        close(fd);
        return aie__fail(AIE_PROTOCOL_ERROR, "a segment is shared once");
    }
    TRY(aie__segment_adopt(end, link->client, fd, share->size));
    (*end)->origin = link;
    (*end)->their_id = share->id;
    return AIE_SUCCESS;
}

static int on_tidy(struct link *link, const struct message *tidy)
{
    for (size_t i = 0; i < tidy->count; i++) {
        struct segment **at = find_theirs(link, tidy->ids[i]);
        if (!*at)
            return not_shared(tidy->ids[i]);
        forget(link, at);
    }
    return AIE_SUCCESS;
}

static int resolve(struct block **dst, struct link *link, const struct part *part)
{
    if (part->bytes) {
        TRY(aie__block_private(dst, part->bytes, (size_t)part->length));
        aie__block_count(link->client, *dst);
        return AIE_SUCCESS;
    }
    struct segment *segment = *find_theirs(link, part->segment);
    TRY(segment ? aie__block_result(dst, segment, part) : not_shared(part->segment));
    link->client->memory.result_bytes += part->length;
    return AIE_SUCCESS;
}

static int resolve_all(struct block **dst, struct link *link, const struct message *reply)
{
    TRY(resolve(dst, link, &reply->parts[0]));
    struct payload *parts = &(*dst)->parts;
    if (reply->count > 1 && !(parts->spans = calloc(reply->count - 1, sizeof *parts->spans)))
        return aie__no_memory();
    for (size_t i = 1; i < reply->count; i++) {
        struct block *block;
        TRY(resolve(&block, link, &reply->parts[i]));
        parts->spans[parts->count++] = (struct span){block, block->data, block->length};
    }
    return AIE_SUCCESS;
}

static int on_reply(struct link *link, const struct message *reply)
{
    aie_session *session = link->session;
    struct call *call = session->step ? session->step : session->calls;
    while (call && call->id != reply->id)
        call = call->next;
    bool is_chunk = reply->tag == TAG_CHUNK;
    if (!call || !call->sent || (is_chunk && call->op != OP_STREAM))
        return aie__fail(AIE_PROTOCOL_ERROR,
                         "the worker answered call %" PRIu64 ", which is not open", reply->id);
    struct block *result = NULL;
    int code = reply->code ? AIE_SUCCESS : resolve_all(&result, link, reply);
    if (code) {
        aie__block_drop(link->client, result);
        return code;
    }
    if (is_chunk)
        return aie__on_chunk(session, call, result);
    if (reply->code)
        aie__fail(reply->code, "%s", reply->text);
    if (call == session->step)
        aie__on_replayed(session, reply->code, result);
    else
        aie__on_answered(session, call, reply->code, result);
    return AIE_SUCCESS;
}

static int on_message(struct link *link, const struct message *message, int fd)
{
    if (message->tag == TAG_SHARE)
        return on_share(link, message, fd);
    if (fd >= 0)
        close(fd);
    switch (message->tag) {
    case TAG_REPLY:
    case TAG_CHUNK:
        return on_reply(link, message);
    case TAG_TIDY:
        return on_tidy(link, message);
    case TAG_BYE:
        aie__on_bye(link->session, message->text);
        return AIE_SUCCESS;
    default:
        return aie__fail(AIE_PROTOCOL_ERROR, "a worker sent a message that only the server may");
    }
}

/* Serves one message, which may free the link, and says whether there was one. */
static bool read_one(struct link *link)
{
    aie_session *session = link->session;
    struct message message;
    int fd;
    enum arrival arrival =
        aie__peer_receive(&message, &fd, &link->peer, &link->client->from_worker);
    if (!session) {
        if (fd >= 0)
            close(fd);
        if (arrival == END_OF_FILE)
            aie__link_close(link);
    } else if (arrival == END_OF_FILE) {
        link->hung_up = true;
        aie__peer_unwatch(&link->peer); /* the server is about to say why */
    } else if (arrival != NOTHING) {
        int code = arrival == ARRIVED ? on_message(link, &message, fd) : AIE_PROTOCOL_ERROR;
        if (code)
            aie__on_broken(session, code);
    }
    return arrival == ARRIVED;
}

static void on_readable(void *link)
{
    read_one(link);
}

void aie__read_out(aie_session *session)
{
    while (session->link && read_one(session->link))
        continue;
}

int aie__link_open(aie_session *session, int fd)
{
    aie_client *client = session->client;
    struct link *link = calloc(1, sizeof *link);
    if (!link) {
        close(fd);
        return aie__no_memory();
    }
    int code = aie__peer_open(&link->peer, &client->loop, fd, on_readable, link);
    if (code) {
        free(link);
        return code;
    }
    link->client = client;
    link->session = session;
    link->next = client->links;
    client->links = session->link = link;
    return AIE_SUCCESS;
}

void aie__link_leave(struct link *link, struct call *lent)
{
    link->session = NULL;
    link->lent = lent;
    link->shared_count = 0;
    while (link->theirs)
        forget(link, &link->theirs);
    if (lent && !link->hung_up)
        aie__peer_hang_up(&link->peer);
    else
        aie__link_close(link);
}

void aie__link_close(struct link *link)
{
    struct link **at = &link->client->links;
    while (*at != link)
        at = &(*at)->next;
    *at = link->next;
    aie__peer_close(&link->peer);
    for (struct call *call; (call = link->lent); aie__call_free(link->client, call))
        link->lent = call->next;
    free(link);
}

static uint64_t *find_shared(struct link *link, uint64_t segment)
{
    for (size_t i = 0; i < link->shared_count; i++)
        if (link->shared[i] == segment)
            return &link->shared[i];
    return NULL;
}

static int share(struct link *link, const struct segment *segment)
{
    if (find_shared(link, segment->id))
        return AIE_SUCCESS;
    if (link->shared_count == MAX_SEGMENTS)
        return aie__fail(AIE_OUT_OF_MEMORY, "a session can use at most %d segments at a time",
                         MAX_SEGMENTS);
    aie__pack_share(&link->peer.loop->packet, segment->id, segment->size);
    TRY(aie__peer_send(&link->peer, segment->fd));
    link->shared[link->shared_count++] = segment->id;
    return AIE_SUCCESS;
}

int aie__link_send(struct link *link, const struct call *call)
{
    struct part parts[MAX_PARTS];
    for (size_t i = 0; i < call->input.count; i++) {
        const struct span *span = &call->input.spans[i];
        const struct segment *segment = span->block->segment;
        parts[i] = (struct part){.bytes = segment ? NULL : span->data, .length = span->length};
        if (segment) {
            TRY(share(link, segment));
            parts[i].segment = segment->id;
            parts[i].offset = (uint64_t)(span->data - segment->base);
        }
    }
    aie__pack_call(&link->peer.loop->packet, call->id, call->op, call->until, call->option, parts,
                   call->input.count, link->session->superseded);
    link->session->superseded = 0;
    return aie__peer_send(&link->peer, -1);
}

/* At once and not with the next call, because the caller may never come back to the library. */
void aie__link_free_result(struct link *link, uint64_t handle, bool reusable)
{
    if (reusable)
        aie__pack_tidy(&link->peer.loop->packet, &handle, NULL);
    else
        aie__pack_free_no_reuse(&link->peer.loop->packet, handle);
    aie__peer_send(&link->peer, -1);
}

void aie__links_retire(aie_client *client, uint64_t segment)
{
    for (struct link *link = client->links; link; link = link->next) {
        uint64_t *entry = find_shared(link, segment);
        if (entry) {
            *entry = link->shared[--link->shared_count];
            aie__pack_tidy(&client->loop.packet, NULL, &segment);
            aie__peer_send(&link->peer, -1);
        }
    }
}
