/* A stream's chunks, from their arrival to their callback. The rest of a stream is a call. */
#include "client.h"

enum { MAX_CHUNKS = 64, MAX_BYTES = 4 << 20 }; /* that a worker sends ahead of the reader */

static bool is_held_back(const struct call *call)
{
    return call->chunks - call->taken >= MAX_CHUNKS || call->untaken_bytes >= MAX_BYTES;
}

static uint64_t size_of(const struct block *chunk)
{
    uint64_t size = chunk->length;
    for (size_t i = 0; i < chunk->parts.count; i++)
        size += chunk->parts.spans[i].length;
    return size;
}

int aie__on_chunk(aie_session *session, struct call *call, struct block *chunk)
{
    struct event *event = call->ending ? malloc(sizeof *event) : NULL;
    if (!event) {
        aie__block_drop(session->client, chunk);
        return call->ending ? aie__no_memory() : AIE_SUCCESS;
    }
    *event = *call->ending;
    event->is_chunk = true;
    event->result = chunk;
    aie__queue_event(session->client, event);
    call->chunks++;
    call->untaken_bytes += size_of(chunk);
    call->until = is_held_back(call) ? INFINITY : aie__now() + call->timeout;
    return AIE_SUCCESS;
}

void aie__on_taken(const struct event *chunk)
{
    aie_session *session = chunk->session;
    struct call *call = aie__find_call(session, chunk->request);
    if (!call || !call->ending)
        return;
    struct loop *loop = &session->client->loop;
    bool was_held_back = is_held_back(call);
    call->taken++;
    call->untaken_bytes -= size_of(chunk->result);
    if (was_held_back && !is_held_back(call)) {
        call->until = aie__now() + call->timeout;
        aie__wake_by(loop, call->until);
    }
    aie__pack_credit(&loop->packet, call->id, call->taken);
    aie__peer_send(&session->link->peer, -1);
}

void aie__drop_chunks(aie_session *session, uint64_t request, int code, bool lacks_chunk)
{
    aie_client *client = session->client;
    for (struct event **at = &client->events, *event; (event = *at);) {
        bool is_its = event->session == session && event->request == request;
        if (is_its && event->is_chunk) {
            *at = event->next;
            aie__block_drop(client, event->result);
            free(event);
            lacks_chunk = true;
            continue;
        }
        if (is_its && lacks_chunk && !event->code) { /* or a part would pass for the whole */
            aie__block_drop(client, event->result);
            event->result = NULL;
            event->code = code;
            event->text = strdup(aie_last_error());
        }
        client->last_event = event;
        at = &event->next;
    }
}
