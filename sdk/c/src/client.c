/* A client's beginning and end, its timer, and its queue of callbacks. */
#include <unistd.h>

#include "client.h"

static const double DEFAULT_TIMEOUT = 30;

int aie__check_client(const aie_client *client)
{
    REQUIRE(client);
    if (client->pid != getpid())
        return aie__fail(AIE_SERVER_NOT_INIT,
                         "this client belongs to process %d; make a new one after a fork",
                         (int)client->pid);
    return AIE_SUCCESS;
}

int aie__check_timeout(double *timeout, const aie_client *client)
{
    if (!(*timeout >= 0))
        return aie__fail(AIE_INVALID_PARAM, "a timeout is a number of seconds from 0 up, not %g",
                         *timeout);
    if (*timeout == 0)
        *timeout = client->config.timeout ? client->config.timeout : DEFAULT_TIMEOUT;
    return AIE_SUCCESS;
}

void aie__queue_event(aie_client *client, struct event *event)
{
    *(client->events ? &client->last_event->next : &client->events) = event;
    client->last_event = event;
    if (event->session && !event->is_chunk)
        event->session->undelivered++;
}

void aie__announce(aie_client *client, const char *engine, const char *cause)
{
    if (!client->config.on_service_dead)
        return;
    size_t cause_size = strlen(cause) + 1;
    struct event *event = calloc(1, sizeof *event + cause_size + (engine ? strlen(engine) + 1 : 0));
    if (!event)
        return;
    event->text = strcpy((char *)(event + 1), cause);
    event->engine = engine ? strcpy(event->text + cause_size, engine) : NULL;
    aie__queue_event(client, event);
}

void aie__signal_events(aie_client *client)
{
    if (client->events)
        aie__wake_by(&client->loop, 0);
}

static void deliver_result(aie_client *client, struct event *event)
{
    aie_session *session = event->session; /* which the callback may release */
    void (*callback)(aie_result *, void *) =
        event->is_chunk ? event->on_chunk : session->config.on_result;
    aie_result result = {event->request, event->tag, event->code, "", {0}};
    if (!event->is_chunk)
        session->undelivered--;
    else if (!client->loop.forked)
        aie__on_taken(event);
    if (event->code)
        result.error = event->text ? event->text : "out of memory";
    else if ((result.code = aie__publish(&result.output, client, event->result)))
        result.error = "out of memory";
    if (result.code && event->is_chunk) /* a stream must not go on without one of its chunks */
        aie__withdraw(session, event->request, result.code, true);
    else if (!client->loop.forked)
        callback(&result, session->config.user);
    if (result.output.data)
        aie_free(client, &result.output);
    free(event->text);
}

/* Runs the oldest callback, or the oldest of one session, and says whether there was one. */
static bool deliver(aie_client *client, const aie_session *only)
{
    struct event **at = &client->events, *before = NULL, *event;
    for (; (event = *at) && only && event->session != only; at = &event->next)
        before = event;
    if (!event)
        return false;
    if (!(*at = event->next))
        client->last_event = before;
    client->callbacks++;
    if (event->session)
        deliver_result(client, event);
    else if (!client->closing)
        client->config.on_service_dead(&(aie_death){event->engine, event->text},
                                       client->config.user);
    client->callbacks--;
    free(event);
    return true;
}

void aie__deliver_all(aie_session *session)
{
    while (deliver(session->client, session))
        continue;
}

static void on_alarm(void *owner)
{
    aie_client *client = owner;
    double now = aie__now();
    if (client->lifeline.fd >= 0)
        aie__peer_flush(&client->lifeline);
    else if (now >= client->retry_at)
        aie__connect(client);
    else
        aie__wake_by(&client->loop, client->retry_at);
    for (struct link *link = client->links; link; link = link->next)
        aie__peer_flush(&link->peer);
    for (aie_session *session = client->sessions; session; session = session->next)
        if (session->calls)
            aie__expire_calls(session, now);
    aie__pool_trim(client, now);
}

static size_t default_quota(void)
{
    uint64_t quarter = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE) / 4;
    return quarter < 1 << 30 ? (size_t)quarter : 1 << 30;
}

static int set_up(aie_client *client)
{
    size_t quota = client->config.quota ? client->config.quota : default_quota();
    client->memory.quota = quota < PTRDIFF_MAX ? quota : PTRDIFF_MAX;
    client->pid = getpid();
    client->lifeline.fd = -1;
    TRY(aie__loop_open(&client->loop, on_alarm, client));
    TRY(aie__check_timeout(&client->config.timeout, client));
    TRY(aie__find_folders(client, client->config.dir));
    client->from_server.zone = msgpack_zone_new(2048);
    client->from_worker.zone = msgpack_zone_new(2048);
    if (!client->from_server.zone || !client->from_worker.zone)
        return aie__no_memory();
    aie__connect(client);
    return AIE_SUCCESS;
}

int aie_client_init(aie_client **client, const aie_client_config *config)
{
    REQUIRE(client);
    if (!(*client = calloc(1, sizeof **client)))
        return aie__no_memory();
    if (config)
        (*client)->config = *config;
    int code = set_up(*client);
    if (code) {
        aie_client_destroy(*client);
        *client = NULL;
    }
    return code;
}

int aie_client_destroy(aie_client *client)
{
    if (!client)
        return AIE_SUCCESS;
    if (client->callbacks)
        return aie__fail(AIE_INVALID_PARAM, "a client cannot be destroyed inside its callback");
    client->closing = true;
    client->loop.forked = client->pid != getpid();
    while (client->sessions)
        aie__session_close(client->sessions);
    while (deliver(client, NULL))
        continue;
    while (client->links)
        aie__link_close(client->links);
    aie__free_all(client);
    if (client->lifeline.fd >= 0)
        aie__peer_close(&client->lifeline);
    aie__loop_close(&client->loop);
    msgpack_zone_free(client->from_server.zone);
    msgpack_zone_free(client->from_worker.zone);
    free(client);
    return AIE_SUCCESS;
}

int aie_client_fd(const aie_client *client)
{
    return client ? client->loop.fd : -1;
}

int aie_client_dispatch(aie_client *client)
{
    TRY(aie__check_client(client));
    aie__catch_up(&client->loop);
    /* Only those that are due now, or callbacks that start requests could go on for ever. */
    size_t due = 0;
    for (struct event *event = client->events; event; event = event->next)
        due++;
    while (due-- && deliver(client, NULL))
        continue;
    aie__signal_events(client);
    return AIE_SUCCESS;
}
