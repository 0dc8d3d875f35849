/* A call from its start to its one ending. */
#include "client.h"

enum { MAX_OPTIONS = 1024 };

static const double STALE_AFTER = 1e-3;

void aie__setting_free(aie_client *client, struct setting *setting)
{
    if (setting)
        aie__payload_drop(client, &setting->value);
    free(setting);
}

void aie__call_free(aie_client *client, struct call *call)
{
    aie__payload_drop(client, &call->input);
    aie__setting_free(client, call->setting);
    free(call);
}

static bool is_same(aie_option a, aie_option b)
{
    return a.name && b.name ? !strcmp(a.name, b.name) : a.name == b.name && a.number == b.number;
}

/* Settings are replayed in the order of their last values. */
static void remember(aie_session *session, struct setting *setting)
{
    struct setting **at = &session->settings;
    for (struct setting *old; (old = *at);) {
        if (is_same(old->option, setting->option)) {
            *at = old->next;
            aie__setting_free(session->client, old);
        } else {
            at = &old->next;
        }
    }
    *at = setting;
}

static int add_setting(struct call *call, aie_session *session, const aie_data *src)
{
    size_t others = 0;
    for (struct setting *each = session->settings; each; each = each->next)
        others += !is_same(each->option, call->option);
    if (others >= MAX_OPTIONS)
        return aie__fail(AIE_OUT_OF_MEMORY, "a session can set at most %d different options",
                         MAX_OPTIONS);
    const char *name = call->option.name;
    struct setting *setting = calloc(1, sizeof *setting + (name ? strlen(name) + 1 : 0));
    if (!(call->setting = setting))
        return aie__no_memory();
    setting->option = (aie_option){name ? strcpy(setting->name, name) : NULL, call->option.number};
    TRY(aie__snapshot(&setting->value, session->client, src));
    return aie__stage_snapshot(&call->input, session->client, &setting->value);
}

void aie__end(aie_client *client, struct call *call, int code, struct block *result)
{
    struct event *ending = call->ending;
    if (!ending) {
        aie__block_drop(client, result);
        return;
    }
    call->ending = NULL;
    ending->ended = true;
    ending->code = code;
    ending->text = code ? strdup(aie_last_error()) : NULL;
    ending->result = result;
    if (ending->queued)
        aie__queue_event(client, ending);
}

void aie__finish(aie_session *session, struct call *call, int code, struct block *result)
{
    struct call **at = &session->calls;
    while (*at != call)
        at = &(*at)->next;
    *at = call->next;
    if (call->setting && !code) { /* also if its caller has given up, since the worker has it */
        remember(session, call->setting);
        call->setting = NULL;
    }
    aie__end(session->client, call, code, result);
    aie__call_free(session->client, call);
}

static void send_cancel(aie_session *session, const struct call *call)
{
    aie__pack_cancel(&session->client->loop.packet, call->id, !call->ending);
    aie__peer_send(&session->link->peer, -1);
}

/* A busy worker reads nothing, so it could not drop old frames. It gets one at a time. */
static bool holds_back(const aie_session *session, enum op op)
{
    const aie_engine_info *info = aie_session_info(session);
    return session->config.latest_only && op == OP_PROCESS && !(info && info->asynchronous);
}

static int superseded(aie_session *session)
{
    session->superseded++;
    return aie__fail(AIE_SUPERSEDED, "a newer request took this one's place");
}

static void supersede(aie_session *session)
{
    struct call *older = NULL;
    for (struct call *call = session->calls; call; call = call->next) {
        if (call->op != OP_PROCESS)
            continue;
        if (older && !older->sent) {
            aie__finish(session, older, superseded(session), NULL);
        } else if (older && older->ending && !older->overtaken) {
            older->overtaken = true;
            send_cancel(session, older);
        }
        older = call;
    }
}

void aie__advance(aie_session *session)
{
    if (holds_back(session, OP_PROCESS))
        supersede(session);
    bool busy = false;
    for (struct call *call = session->calls, *next; call && session->state == READY; call = next) {
        next = call->next;
        if (!call->sent && busy && call->op == OP_PROCESS)
            return;
        int code = call->sent ? AIE_SUCCESS : aie__link_send(session->link, call);
        if (code) {
            aie__finish(session, call, code, NULL);
        } else {
            call->sent = true;
            busy |= holds_back(session, call->op);
        }
    }
}

void aie__on_answered(aie_session *session, struct call *call, int code, struct block *result)
{
    bool dropped = call->overtaken && call->ending && code == AIE_CANCELLED;
    aie__finish(session, call, dropped ? superseded(session) : code, result);
    if (session->config.latest_only)
        aie__advance(session);
}

/* Ends a call for its caller. If a worker has it, the loan goes on until the answer. */
static void abandon(aie_session *session, struct call *call, int code)
{
    if (!call->sent) {
        aie__finish(session, call, code, NULL);
        return;
    }
    aie__end(session->client, call, code, NULL);
    send_cancel(session, call);
}

struct call *aie__find_call(const aie_session *session, uint64_t id)
{
    struct call *call = session->calls;
    while (call && call->id != id)
        call = call->next;
    return call;
}

void aie__cancel_streams(aie_session *session, int code)
{
    for (struct call *call = session->calls, *next; call; call = next) {
        next = call->next;
        if (call->op == OP_STREAM && call->ending)
            abandon(session, call, code);
    }
}

void aie__expire_calls(aie_session *session, double now)
{
    aie__read_out(session); /* an answer that has come counts, however late it is read */
    for (struct call *call = session->calls, *next; call; call = next) {
        next = call->next;
        if (!call->ending)
            continue;
        if (call->until > now) {
            aie__wake_by(&session->client->loop, call->until);
            continue;
        }
        int code = aie__absence(session->client, call->timeout);
        if (!code)
            code = aie__fail(AIE_SYNC_MSG_TIMEOUT, "engine '%s' %s in %g s", session->name,
                             call->chunks ? "sent no further chunk" : "did not answer",
                             call->timeout);
        abandon(session, call, code);
    }
    aie__advance(session);
}

static int check_session(const aie_session *session)
{
    REQUIRE(session);
    TRY(aie__check_client(session->client));
    if (session->state == CLOSED)
        return aie__fail(AIE_SERVER_NOT_INIT, "this session of engine '%s' is closed",
                         session->name);
    return AIE_SUCCESS;
}

static int admit(aie_session *session, enum op op, bool queued)
{
    enum loss loss = session->untold, harmless = op == OP_RESET ? STATE_LOST : NO_LOSS;
    session->untold = NO_LOSS;
    if (loss > harmless && op != OP_RELEASE)
        return aie__fail(AIE_STATE_LOST, "%s",
                         session->untold_text ? session->untold_text : "state was lost");
    size_t count = queued ? session->undelivered : 0;
    for (struct call *call = session->calls; call; call = call->next)
        count++;
    if (count >= session->max_in_flight && op != OP_RELEASE && !holds_back(session, op))
        return aie__fail(AIE_QUEUE_FULL,
                         "this session has %zu calls in flight, which is the max_in_flight of "
                         "engine '%s'",
                         count, session->name);
    return AIE_SUCCESS;
}

/* If this succeeds, `ending` will be ended once. */
static int start(double *until, aie_session *session, struct event *ending, enum op op,
                 aie_option option, const aie_data *src, double timeout)
{
    aie_client *client = session->client;
    TRY(aie__check_timeout(&timeout, client));
    TRY(aie__check_name(option.name, "an option"));
    double now = aie__now();
    /* No thread reads for us, and a death that is old news must not be blamed on this call. */
    if (now - client->loop.last_turn > STALE_AFTER)
        aie__catch_up(&client->loop);
    struct call *call = malloc(sizeof *call + (option.name ? strlen(option.name) + 1 : 0));
    if (!call)
        return aie__no_memory();
    *until = now + timeout;
    *call = (struct call){.op = op, .option = option, .timeout = timeout, .until = *until};
    if (option.name)
        call->option.name = strcpy((char *)(call + 1), option.name);
    int code = op == OP_SET_OPTION ? add_setting(call, session, src)
                                   : aie__stage(&call->input, client, src);
    if (code || (code = admit(session, op, ending->queued))) {
        aie__call_free(client, call);
        return code;
    }
    struct call **end = &session->calls;
    while (*end)
        end = &(*end)->next;
    *end = call;
    call->ending = ending;
    ending->request = call->id = ++session->last_call;
    aie__advance(session);
    aie__need_worker(session);
    return AIE_SUCCESS;
}

int aie__call_sync(aie_data *dst, aie_session *session, enum op op, aie_option option,
                   const aie_data *src, double timeout)
{
    if (dst && dst == src)
        return aie__fail(AIE_INVALID_PARAM, "`dst` is `src`, which could then not be freed");
    if (dst)
        *dst = (aie_data){0};
    TRY(check_session(session));
    aie_client *client = session->client;
    struct event ending = {0};
    double until = 0;
    int code = start(&until, session, &ending, op, option, src, timeout);
    if (!code) {
        bool polls = op == OP_PROCESS && !session->config.no_poll;
        aie__wait(&client->loop, polls ? &session->spinner : NULL, &ending.ended, until);
        if (!ending.ended)
            aie__expire_calls(session, until);
    }
    aie__signal_events(client);
    if (ending.code) {
        code = aie__fail(ending.code, "%s", ending.text ? ending.text : "out of memory");
        free(ending.text);
    } else if (dst && ending.result) {
        code = aie__publish(dst, client, ending.result);
    } else {
        aie__block_drop(client, ending.result);
    }
    return code;
}

int aie_client_process_sync(aie_data *dst, aie_session *session, const aie_data *src,
                            int64_t operation, double timeout)
{
    return aie__call_sync(dst, session, OP_PROCESS, (aie_option){NULL, operation}, src, timeout);
}

int aie_client_reset_sync(aie_session *session, double timeout)
{
    return aie__call_sync(NULL, session, OP_RESET, (aie_option){0}, NULL, timeout);
}

int aie_client_set_option_sync(aie_session *session, aie_option option, const aie_data *src,
                               double timeout)
{
    return aie__call_sync(NULL, session, OP_SET_OPTION, option, src, timeout);
}

int aie_client_get_option_sync(aie_data *dst, aie_session *session, aie_option option,
                               const aie_data *src, double timeout)
{
    return aie__call_sync(dst, session, OP_GET_OPTION, option, src, timeout);
}

/* With `on_chunk` it is a stream. */
static int submit(uint64_t *request, aie_session *session, const aie_data *src, int64_t operation,
                  double timeout, void (*on_chunk)(aie_result *, void *), void *tag)
{
    TRY(check_session(session));
    REQUIRE(session->config.on_result);
    struct event *ending = malloc(sizeof *ending);
    if (!ending)
        return aie__no_memory();
    *ending = (struct event){.session = session, .queued = true, .tag = tag, .on_chunk = on_chunk};
    double until = 0;
    enum op op = on_chunk ? OP_STREAM : OP_PROCESS;
    int code = start(&until, session, ending, op, (aie_option){NULL, operation}, src, timeout);
    if (request)
        *request = ending->request;
    if (code)
        free(ending);
    else
        aie__wake_by(&session->client->loop, until);
    aie__signal_events(session->client);
    return code;
}

int aie_client_process(uint64_t *request, aie_session *session, const aie_data *src,
                       int64_t operation, double timeout, void *tag)
{
    return submit(request, session, src, operation, timeout, NULL, tag);
}

int aie_client_stream(uint64_t *request, aie_session *session, const aie_data *src,
                      int64_t operation, double timeout,
                      void (*on_chunk)(aie_result *chunk, void *user), void *tag)
{
    REQUIRE(on_chunk);
    return submit(request, session, src, operation, timeout, on_chunk, tag);
}

void aie__withdraw(aie_session *session, uint64_t request, int code, bool lacks_chunk)
{
    struct call *call = aie__find_call(session, request);
    aie__drop_chunks(session, request, code, lacks_chunk);
    if (call && call->ending)
        abandon(session, call, code);
    aie__advance(session);
}

int aie_client_cancel(aie_session *session, uint64_t request)
{
    TRY(check_session(session));
    aie__withdraw(session, request, aie__fail(AIE_CANCELLED, "the call was cancelled"), false);
    aie__signal_events(session->client);
    return AIE_SUCCESS;
}
