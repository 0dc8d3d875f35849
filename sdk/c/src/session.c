/* A session's beginning and end. */
#include <inttypes.h>
#include <stdio.h>

#include "client.h"

enum { FIRST_MAX_IN_FLIGHT = 64 }; /* until an engine has said its own */

/* Each different description is kept, since the caller may hold on to any of them. */
struct description {
    struct description *next;
    msgpack_sbuffer packed;
    msgpack_zone *zone;
    aie_engine_info info;
};

static void description_free(struct description *description)
{
    msgpack_sbuffer_destroy(&description->packed);
    msgpack_zone_free(description->zone);
    free(description);
}

int aie__describe(aie_session *session, msgpack_object info)
{
    struct description *new = calloc(1, sizeof *new);
    if (!new)
        return aie__no_memory();
    msgpack_packer packer = {&new->packed, msgpack_sbuffer_write};
    int code = msgpack_pack_object(&packer, info) || !(new->zone = msgpack_zone_new(512))
                   ? aie__no_memory()
                   : aie__parse_info(&new->info, new->zone, info);
    if (code) {
        description_free(new);
        return code;
    }
    for (struct description **at = &session->descriptions, *old; (old = *at); at = &old->next) {
        if (old->packed.size == new->packed.size &&
            !memcmp(old->packed.data, new->packed.data, new->packed.size)) {
            description_free(new);
            *at = old->next;
            new = old;
            break;
        }
    }
    new->next = session->descriptions;
    session->descriptions = new;
    return AIE_SUCCESS;
}

const aie_engine_info *aie_session_info(const aie_session *session)
{
    return session && session->descriptions ? &session->descriptions->info : NULL;
}

static int closed(const aie_session *session)
{
    return aie__fail(AIE_SERVER_NOT_INIT, "this session of engine '%s' was closed", session->name);
}

void aie__session_close(aie_session *session)
{
    aie_client *client = session->client;
    aie_session **at = &client->sessions;
    while (*at != session)
        at = &(*at)->next;
    *at = session->next;
    aie__fail_all(session, closed(session));
    session->state = CLOSED;
    aie__deliver_all(session);
    for (struct setting *each; (each = session->settings); aie__setting_free(client, each))
        session->settings = each->next;
    for (struct description *each; (each = session->descriptions); description_free(each))
        session->descriptions = each->next;
    aie__payload_drop(client, &session->prepare_input);
    aie__inference_free(client, session->inference);
    free(session->untold_text);
    free(session);
}

/* Closes a session, and returns the error that came before. */
static int close_after(aie_session *session, int code)
{
    char text[MAX_ERROR];
    strcpy(text, aie_last_error());
    aie__session_close(session);
    return code ? aie__fail(code, "%s", text) : AIE_SUCCESS;
}

static int create(aie_session **dst, aie_client *client, const aie_session_config *config,
                  const aie_data *src)
{
    *dst = NULL;
    TRY(aie__check_client(client));
    REQUIRE(config);
    TRY(aie__check_name(config->engine, "an engine"));
    if (config->priority < -100 || config->priority > 100)
        return aie__fail(AIE_INVALID_PARAM, "a priority is -100 to 100, not %d", config->priority);
    if (client->closing)
        return aie__fail(AIE_SERVER_NOT_INIT, "this client is being destroyed");
    TRY(aie__check_room("a new session"));
    aie_session *session = calloc(1, sizeof *session);
    if (!session)
        return aie__no_memory();
    session->client = client;
    session->config = *config;
    session->max_in_flight = FIRST_MAX_IN_FLIGHT;
    if (config->engine)
        session->config.engine = strcpy(session->name, config->engine);
    else
        snprintf(session->name, sizeof session->name, "type %" PRId64 ", version %" PRId64,
                 config->algorithm_type, config->algorithm_version);
    session->next = client->sessions;
    client->sessions = session;
    int code = aie__snapshot(&session->prepare_input, client, src);
    if (code)
        return close_after(session, code);
    *dst = session;
    return AIE_SUCCESS;
}

int aie_client_prepare(aie_session **session, aie_client *client, const aie_session_config *config,
                       const aie_data *src)
{
    REQUIRE(session);
    TRY(create(session, client, config, src));
    aie__need_worker(*session);
    return AIE_SUCCESS;
}

int aie_client_prepare_sync(aie_session **session, aie_data *dst, aie_client *client,
                            const aie_session_config *config, const aie_data *src, double timeout)
{
    REQUIRE(session);
    int code = create(session, client, config, src);
    if (dst)
        *dst = (aie_data){0};
    if (!code && (code = aie__call_sync(dst, *session, OP_READY, (aie_option){0}, NULL, timeout))) {
        close_after(*session, code);
        *session = NULL;
    }
    return code;
}

int aie_client_release_sync(aie_session *session, const aie_data *src, double timeout)
{
    REQUIRE(session);
    aie_client *client = session->client;
    TRY(aie__check_client(client));
    if (session->state == CLOSED)
        return aie__fail(AIE_SERVER_NOT_INIT, "this session is being released already");
    aie__catch_up(&client->loop);
    aie__cancel_streams(session, closed(session));
    /* Waiting behind a call that the caller gave up on would undo its timeout. Without a call,
     * the worker releases the session when the link closes. */
    bool release = session->state == READY && ((src && src->length) || !session->calls);
    for (struct call *call = session->calls; call; call = call->next)
        release |= call->ending != NULL;
    int code = AIE_SUCCESS;
    if (release)
        code = aie__call_sync(NULL, session, OP_RELEASE, (aie_option){0}, src, timeout);
    code = close_after(session, code);
    aie__signal_events(client);
    return code;
}
