/* A session that outlives its workers.
 *
 *     DETACHED --call--> OPENING --Opened--> REPLAYING --prepared--> READY
 *         ^------------------ Lost, Bye, or the server's death -------'
 *
 * Replaying sends `prepare` and then the options, one at a time. Calls wait until it is done. A
 * session that loses a ready worker opens again at once; otherwise it does so when a call needs it.
 */
#include <stdio.h>

#include "client.h"

enum { MAX_RESENDS = 5 };

#define AFRESH "%s, so this session's state is gone; the next call starts afresh"
#define MID_STREAM "%s in the middle of this stream"

static bool has_state(const aie_session *session)
{
    return session->state == READY && !aie_session_info(session)->stateless;
}

/* The next call fails with the latest error. */
static void tell_next_call(aie_session *session, enum loss loss)
{
    if (loss < session->untold)
        return;
    free(session->untold_text);
    session->untold = loss;
    session->untold_text = strdup(aie_last_error());
}

/* State is being lost. If no caller is waiting to hear of it, the next one will. */
static void lose_state(aie_session *session, const char *text)
{
    if (!has_state(session))
        return;
    for (struct call *call = session->calls; call; call = call->next)
        if (call->ending)
            return;
    aie__fail(0, AFRESH, text);
    tell_next_call(session, STATE_LOST);
}

/* Leaves the worker. What stays are the calls that still need an ending or another worker.
 *
 * With a code, it is not confirmed that the worker reads nothing more: the calls that it has end
 * with that code, and stay lent until its end of the link closes. */
static void detach(aie_session *session, int code)
{
    aie_client *client = session->client;
    struct call *lent = session->step;
    for (struct call **at = &session->calls, *call; (call = *at);) {
        if (call->sent && (code || !call->ending)) {
            *at = call->next;
            aie__end(client, call, code, NULL);
            call->next = lent;
            lent = call;
        } else {
            call->sent = call->overtaken = false;
            at = &call->next;
        }
    }
    if (session->link) {
        session->link->hung_up |= !code;
        aie__link_leave(session->link, lent);
    }
    aie__block_drop(client, session->prepared);
    session->prepared = NULL;
    session->step = NULL;
    session->link = NULL;
    session->state = DETACHED;
}

void aie__fail_all(aie_session *session, int code)
{
    detach(session, code);
    while (session->calls)
        aie__finish(session, session->calls, code, NULL);
}

void aie__need_worker(aie_session *session)
{
    if (session->state == DETACHED) {
        session->state = OPENING;
        session->open_id = ++session->client->last_question;
        aie__ask_for_worker(session);
    }
}

static int send_step(aie_session *session, enum op op, aie_option option,
                     const struct payload *input)
{
    struct call *step = session->step = malloc(sizeof *step);
    if (!step)
        return aie__no_memory();
    *step = (struct call){
        .id = ++session->last_call, .op = op, .option = option, .until = INFINITY, .sent = true};
    TRY(aie__stage_snapshot(&step->input, session->client, input));
    return aie__link_send(session->link, step);
}

static bool same_tensors(const aie_tensor_spec *a, const aie_tensor_spec *b, size_t count)
{
    for (; count--; a++, b++)
        if (strcmp(a->name, b->name) || a->dtype != b->dtype || a->rank != b->rank ||
            a->scale != b->scale || a->zero_point != b->zero_point ||
            (a->rank > 0 && memcmp(a->shape, b->shape, (size_t)a->rank * sizeof *a->shape)))
            return false;
    return true;
}

/* A reload cannot refuse a change for the sake of a session that has no worker. */
static void check_tensors(aie_session *session, const aie_engine_info *old)
{
    const aie_engine_info *now = aie_session_info(session);
    if (!old || old == now ||
        (old->input_count == now->input_count && old->output_count == now->output_count &&
         same_tensors(old->inputs, now->inputs, now->input_count) &&
         same_tensors(old->outputs, now->outputs, now->output_count)))
        return;
    aie__fail(0, "engine '%s' has other inputs or outputs now; aie_session_info lists them",
              session->name);
    if (!session->calls)
        tell_next_call(session, TENSORS_CHANGED);
    for (struct call *call = session->calls, *next; call; call = next) {
        next = call->next;
        if (call->op != OP_READY)
            aie__finish(session, call, AIE_STATE_LOST, NULL);
    }
}

static int attach(aie_session *session, const struct message *opened, int fd)
{
    TRY(fd < 0 ? aie__no_descriptor() : aie__link_open(session, fd));
    const aie_engine_info *old = aie_session_info(session);
    TRY(aie__describe(session, opened->info));
    check_tensors(session, old);
    if (!session->config.engine)
        snprintf(session->name, sizeof session->name, "%s", opened->engine);
    session->state = REPLAYING;
    session->max_in_flight = opened->max_in_flight;
    session->next_setting = session->settings;
    return send_step(session, OP_PREPARE, (aie_option){0}, &session->prepare_input);
}

void aie__on_opened(aie_session *session, const struct message *opened, int fd)
{
    int code = attach(session, opened, fd);
    if (code)
        aie__fail_all(session, code);
}

static void become_ready(aie_session *session)
{
    session->state = READY;
    for (struct call *call = session->calls, *next; call; call = next) {
        next = call->next;
        if (call->op == OP_READY) {
            session->prepared->references++;
            aie__finish(session, call, AIE_SUCCESS, session->prepared);
        }
    }
    aie__advance(session);
    aie__block_drop(session->client, session->prepared);
    session->prepared = NULL;
}

void aie__on_replayed(aie_session *session, int code, struct block *result)
{
    if (session->step->op == OP_PREPARE)
        session->prepared = result;
    else
        aie__block_drop(session->client, result);
    aie__call_free(session->client, session->step);
    session->step = NULL;
    struct setting *setting = session->next_setting;
    if (!code && setting) {
        session->next_setting = setting->next;
        code = send_step(session, OP_SET_OPTION, setting->option, &setting->value);
    }
    if (code)
        aie__fail_all(session, code);
    else if (!setting)
        become_ready(session);
}

/* A release alone is not worth a new worker. Behind other calls, it is how the caller waits. */
static bool is_lone_release(const aie_session *session, const struct call *call)
{
    return call->op == OP_RELEASE && session->calls == call && !call->next;
}

static void on_death(aie_session *session, const char *text, uint64_t running)
{
    bool in_use = session->state == READY, resend = !has_state(session);
    lose_state(session, text);
    detach(session, AIE_SUCCESS);
    for (struct call *call = session->calls, *next; call; call = next) {
        next = call->next;
        in_use &= call->op != OP_RELEASE;
        if (call->chunks)
            aie__fail(0, MID_STREAM, text);
        else if (call->id == running)
            aie__fail(0, "%s while it ran this request", text);
        else if (!resend || is_lone_release(session, call))
            aie__fail(0, "%s; this request may have run", text);
        else if (++call->losses > MAX_RESENDS)
            aie__fail(0, "%s; this request has outlived %d workers, and may have run", text,
                      call->losses);
        else
            continue;
        aie__finish(session, call, AIE_WORKER_DIED, NULL);
    }
    if (in_use || session->calls)
        aie__need_worker(session);
}

void aie__on_lost(aie_session *session, const struct message *lost)
{
    if (!lost->died) {
        aie__fail(0, "the worker dropped this session: %s", lost->text);
        aie__on_broken(session, AIE_PROTOCOL_ERROR);
        return;
    }
    char text[MAX_ERROR];
    snprintf(text, sizeof text, "the worker of engine '%s' %s", session->name, lost->text);
    uint64_t running = lost->running_session == session->open_id ? lost->running_call : 0;
    if (session->step && session->step->id == running)
        aie__fail_all(session,
                      aie__fail(AIE_WORKER_DIED, "%s while it prepared this session", text));
    else
        on_death(session, text, running);
}

void aie__on_bye(aie_session *session, const char *reason)
{
    char text[MAX_ERROR];
    snprintf(text, sizeof text, "the worker of engine '%s' was replaced (%s)", session->name,
             reason);
    bool resend = !has_state(session);
    lose_state(session, text);
    detach(session, AIE_SUCCESS);
    for (struct call *call = session->calls, *next; call; call = next) {
        next = call->next;
        if ((!resend && call->op != OP_RESET) || is_lone_release(session, call))
            aie__finish(session, call, aie__fail(AIE_STATE_LOST, AFRESH, text), NULL);
        else if (call->chunks)
            aie__finish(session, call, aie__fail(AIE_WORKER_DIED, MID_STREAM, text), NULL);
    }
    if (session->calls)
        aie__need_worker(session);
}

void aie__on_broken(aie_session *session, int code)
{
    char text[MAX_ERROR];
    strcpy(text, aie_last_error());
    lose_state(session, text);
    aie__fail_all(session, aie__fail(code, "%s", text));
}

void aie__on_server_dead(aie_session *session, const char *cause)
{
    aie__read_out(session);
    bool in_use = session->state == READY;
    aie__on_broken(session, aie__fail(AIE_SA_SERVICE_EXCEPTION, "%s", cause));
    if (in_use)
        aie__need_worker(session);
}
