/* The thread that talks to the service. It has one frame at the worker, and one more waiting.
 *
 * The waiting frame is only a reference, so a frame that a newer one replaces is never copied.
 */
#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "inferd.h"

enum {
    REPORT = 1,              /* the operation that a vision plugin answers with a map */
    SWEEP_MILLISECONDS = 500 /* the longest that an idle thread keeps memory that upstream freed */
};

struct InferdCaller {
    InferdCallerConfig config; /* its pointers to the element's properties are not used later */
    GThread *thread;
    int wake_fd;

    /* These are the thread's own. */
    aie_client *client;
    aie_session *session;
    InferdAttachments attachments;
    GstStructure *options;
    GPtrArray *question_memory;
    aie_value question;
    gint64 sent;

    /* These are under the lock. Only the thread changes `running`. */
    GMutex lock;
    GCond changed;
    InferdFrame *waiting, *running;
    gboolean flushing, stopping;
};

static void frame_free(InferdFrame *frame)
{
    if (frame)
        gst_clear_buffer(&frame->buffer);
    g_free(frame);
}

/* After a timeout the worker may still read the buffer. Its answer is dropped then, so it does no
 * harm that upstream writes to the buffer again. */
static void finish(InferdCaller *caller, InferdOutcome outcome)
{
    InferdFrame *frame = caller->running;
    double waited = (double)(g_get_monotonic_time() - caller->sent + 1) / G_USEC_PER_SEC;
    outcome.no_service =
        outcome.code == AIE_SA_SERVICE_EXCEPTION && waited >= caller->config.timeout;
    gst_clear_buffer(&frame->buffer);
    caller->config.on_outcome(frame, &outcome, caller->config.user);
    g_mutex_lock(&caller->lock);
    caller->running = NULL;
    g_cond_broadcast(&caller->changed);
    g_mutex_unlock(&caller->lock);
    frame_free(frame);
}

static void on_result(aie_result *result, void *user)
{
    InferdCaller *caller = user;
    if (caller->session)
        finish(caller, (InferdOutcome){result->code, result->error, FALSE, &result->output});
}

static void send_frame(InferdCaller *caller)
{
    aie_data request;
    const char *error;
    caller->sent = g_get_monotonic_time();
    int code = inferd_frame_encode(&request, &error, &caller->attachments, caller->running,
                                   &caller->question);
    if (!code) {
        code = aie_client_process(NULL, caller->session, &request, REPORT, 0, NULL);
        aie_free(caller->client, &request);
        error = aie_last_error();
    }
    if (code)
        finish(caller, (InferdOutcome){.code = code, .error = error});
}

static gpointer run(gpointer user)
{
    InferdCaller *caller = user;
    struct pollfd fds[] = {{caller->wake_fd, POLLIN, 0},
                           {aie_client_fd(caller->client), POLLIN, 0}};
    for (;;) {
        inferd_attachments_sweep(&caller->attachments);
        g_mutex_lock(&caller->lock);
        gboolean stopping = caller->stopping, sends = caller->waiting && !caller->running;
        if (sends)
            caller->running = g_steal_pointer(&caller->waiting);
        g_mutex_unlock(&caller->lock);
        if (stopping)
            return NULL;
        if (sends) {
            send_frame(caller);
        } else if (poll(fds, 2, caller->attachments.items->len ? SWEEP_MILLISECONDS : -1) > 0) {
            if (fds[0].revents)
                eventfd_read(caller->wake_fd, &(eventfd_t){0});
            if (fds[1].revents)
                aie_client_dispatch(caller->client);
        }
    }
}

/* Returns the reason for a failure. */
static char *set_up(InferdCaller *caller, const InferdCallerConfig *config)
{
    const char *field = inferd_map_of(&caller->question, caller->options, caller->question_memory);
    if (field)
        return g_strdup_printf("the option '%s' is no boolean, int, double, string or list", field);
    if ((caller->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return g_strdup_printf("cannot make a descriptor: %s", g_strerror(errno));
    aie_client_config client = {.dir = config->dir, .timeout = config->timeout};
    aie_session_config session = {.engine = config->engine,
                                  .priority = config->priority,
                                  .on_result = on_result,
                                  .user = caller};
    if (aie_client_init(&caller->client, &client) ||
        aie_client_prepare(&caller->session, caller->client, &session, NULL))
        return g_strdup(aie_last_error());
    caller->attachments.client = caller->client;
    g_autoptr(GError) error = NULL;
    caller->thread = g_thread_try_new("inferd", run, caller, &error);
    return error ? g_strdup(error->message) : NULL;
}

InferdCaller *inferd_caller_new(const InferdCallerConfig *config, char **error)
{
    InferdCaller *caller = g_new0(InferdCaller, 1);
    caller->config = *config;
    caller->wake_fd = -1;
    caller->options =
        config->options ? gst_structure_copy(config->options) : gst_structure_new_empty("options");
    caller->question_memory = g_ptr_array_new_with_free_func(g_free);
    inferd_attachments_init(&caller->attachments);
    g_mutex_init(&caller->lock);
    g_cond_init(&caller->changed);
    if ((*error = set_up(caller, config)))
        g_clear_pointer(&caller, inferd_caller_free);
    return caller;
}

void inferd_caller_free(InferdCaller *caller)
{
    if (caller->thread) {
        g_mutex_lock(&caller->lock);
        caller->stopping = TRUE;
        g_mutex_unlock(&caller->lock);
        eventfd_write(caller->wake_fd, 1);
        g_thread_join(caller->thread);
    }
    inferd_attachments_clear(&caller->attachments);
    caller->session = NULL; /* so that nobody hears of the request that this ends */
    aie_client_destroy(caller->client);
    frame_free(caller->waiting);
    frame_free(caller->running);
    if (caller->wake_fd >= 0)
        close(caller->wake_fd);
    gst_structure_free(caller->options);
    g_ptr_array_unref(caller->question_memory);
    g_mutex_clear(&caller->lock);
    g_cond_clear(&caller->changed);
    g_free(caller);
}

void inferd_caller_offer(InferdCaller *caller, const InferdFrame *frame)
{
    InferdFrame *new = g_memdup2(frame, sizeof *frame);
    gst_buffer_ref(new->buffer);
    g_mutex_lock(&caller->lock);
    InferdFrame *replaced = caller->waiting;
    gboolean idle = !caller->running;
    caller->waiting = new;
    g_mutex_unlock(&caller->lock);
    if (idle)
        eventfd_write(caller->wake_fd, 1);
    frame_free(replaced);
}

gboolean inferd_caller_wait(InferdCaller *caller, gint64 until)
{
    g_mutex_lock(&caller->lock);
    while ((caller->waiting || caller->running) && !caller->flushing &&
           g_cond_wait_until(&caller->changed, &caller->lock, until))
        continue;
    gboolean flushing = caller->flushing;
    g_mutex_unlock(&caller->lock);
    return !flushing;
}

void inferd_caller_set_flushing(InferdCaller *caller, gboolean flushing)
{
    g_mutex_lock(&caller->lock);
    caller->flushing = flushing;
    InferdFrame *dropped = g_steal_pointer(&caller->waiting);
    g_cond_broadcast(&caller->changed);
    g_mutex_unlock(&caller->lock);
    frame_free(dropped);
}
