/* The connection to the server, made again whenever it ends. */
#include <errno.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client.h"

#define SERVER_SOCKET "/server.sock"
#define SYSTEM_FOLDER "/run/inferd"

static const double FIRST_RETRY = 0.005, LAST_RETRY = 0.5;

/* Made absolute now, since a daemon changes its directory. */
static int add_folder(aie_client *client, const char *folder, const char *below)
{
    struct sockaddr_un *address = &client->addresses[client->address_count];
    char here[sizeof address->sun_path] = "";
    bool relative = folder[0] != '/';
    if ((relative && !getcwd(here, sizeof here)) ||
        (size_t)snprintf(address->sun_path, sizeof address->sun_path, "%s%s%s%s" SERVER_SOCKET,
                         here, relative ? "/" : "", folder, below) >= sizeof address->sun_path)
        return aie__fail(AIE_INVALID_PARAM,
                         "the path of a socket in %s%s does not fit in %zu bytes", folder, below,
                         sizeof address->sun_path - 1);
    address->sun_family = AF_UNIX;
    client->address_count++;
    return AIE_SUCCESS;
}

int aie__find_folders(aie_client *client, const char *folder)
{
    const char *runtime = secure_getenv("XDG_RUNTIME_DIR");
    if (!folder || !*folder)
        folder = secure_getenv("INFERD_DIR");
    if (folder && *folder)
        return add_folder(client, folder, "");
    bool root = geteuid() == 0;
    if (root)
        add_folder(client, SYSTEM_FOLDER, "");
    if (runtime && *runtime) /* if it is too long, no service can be there */
        add_folder(client, runtime, "/inferd");
    return root ? AIE_SUCCESS : add_folder(client, SYSTEM_FOLDER, "");
}

int aie__absence(const aie_client *client, double waited)
{
    if (client->welcomed)
        return AIE_SUCCESS;
    return aie__fail(AIE_SA_SERVICE_EXCEPTION, "no inferd service at %s%s%s after %g s: %s",
                     client->addresses[0].sun_path, client->address_count > 1 ? " or " : "",
                     client->addresses[1].sun_path, waited, client->trouble);
}

static void set_trouble(aie_client *client, const char *text)
{
    snprintf(client->trouble, sizeof client->trouble, "%s", text);
}

static void connect_later(aie_client *client)
{
    double delay = client->retry_delay > FIRST_RETRY ? client->retry_delay : FIRST_RETRY;
    client->retry_delay = delay * 1.5 < LAST_RETRY ? delay * 1.5 : LAST_RETRY;
    client->retry_at = aie__now() + delay;
    aie__wake_by(&client->loop, client->retry_at);
}

static void refuse_all(aie_client *client, int code)
{
    for (aie_session *session = client->sessions; session; session = session->next)
        if (session->state == OPENING)
            aie__fail_all(session, code);
}

void aie__ask_for_worker(aie_session *session)
{
    aie_client *client = session->client;
    if (client->welcomed) {
        aie__pack_open(&client->loop.packet, session->open_id, &session->config, aie__now());
        int code = aie__peer_send(&client->lifeline, -1);
        if (code)
            aie__fail_all(session, code);
    } else if (client->lifeline.fd < 0) {
        client->retry_at = client->retry_delay = 0;
        aie__wake_by(&client->loop, 0);
    }
}

static void on_end(aie_client *client, const char *cause)
{
    bool welcomed = client->welcomed;
    client->welcomed = false;
    aie__peer_close(&client->lifeline);
    connect_later(client);
    if (!welcomed)
        return;
    set_trouble(client, cause);
    aie__announce(client, NULL, client->trouble);
    for (aie_session *session = client->sessions; session; session = session->next)
        aie__on_server_dead(session, client->trouble);
}

static aie_session *find_session(aie_client *client, uint64_t open_id, bool opening)
{
    for (aie_session *session = client->sessions; session; session = session->next)
        if (session->open_id == open_id && (opening ? session->state == OPENING : !!session->link))
            return session;
    return NULL;
}

static void on_welcome(aie_client *client)
{
    client->welcomed = true;
    client->retry_delay = 0;
    for (aie_session *session = client->sessions; session; session = session->next)
        if (session->state == OPENING)
            aie__ask_for_worker(session);
}

static void on_refused(aie_client *client, const struct message *refused)
{
    aie_session *session = find_session(client, refused->id, true);
    aie__fail(refused->code, "%s", refused->text);
    if (session) {
        aie__fail_all(session, refused->code);
    } else if (!refused->id) {
        set_trouble(client, refused->text);
        client->retry_delay = LAST_RETRY;
        refuse_all(client, refused->code);
    }
}

static void on_lost(aie_client *client, const struct message *lost)
{
    bool announce = lost->died;
    for (size_t i = 0; i < lost->count; i++) {
        aie_session *session = find_session(client, lost->ids[i], false);
        if (session)
            aie__read_out(session);
        if (!session || !session->link) /* as after a Bye, which makes this no news */
            continue;
        if (announce) {
            char cause[MAX_ERROR];
            snprintf(cause, sizeof cause, "the worker of engine '%s' %s", lost->engine, lost->text);
            aie__announce(client, lost->engine, cause);
            announce = false;
        }
        aie__on_lost(session, lost);
    }
}

static void on_message(aie_client *client, const struct message *message, int fd)
{
    aie_session *session;
    if (message->tag == TAG_OPENED && (session = find_session(client, message->id, true))) {
        aie__on_opened(session, message, fd);
        return;
    }
    if (fd >= 0)
        close(fd);
    switch (message->tag) {
    case TAG_OPENED: /* for a session that has been closed since */
        break;
    case TAG_WELCOME:
        on_welcome(client);
        break;
    case TAG_REFUSED:
        on_refused(client, message);
        break;
    case TAG_LOST:
        on_lost(client, message);
        break;
    case TAG_COUNT_BUFFERS:
        aie__pack_buffer_count(&client->loop.packet, client->memory.live, client->memory.live_bytes,
                               client->memory.result_bytes);
        aie__peer_send(&client->lifeline, -1);
        break;
    default:
        on_end(client, "the server sent a message that only a worker may");
    }
}

static void on_readable(void *owner)
{
    aie_client *client = owner;
    struct message message;
    int fd;
    enum arrival arrival =
        aie__peer_receive(&message, &fd, &client->lifeline, &client->from_server);
    if (arrival == ARRIVED)
        on_message(client, &message, fd);
    else if (arrival == MISSED) /* only an Opened is that long, but whose is unknown */
        refuse_all(client, AIE_OUT_OF_MEMORY);
    else if (arrival == BROKEN)
        on_end(client, aie_last_error());
    else if (arrival == END_OF_FILE)
        on_end(client, "the server has stopped or died, and its workers with it");
}

/* Returns an errno. */
static int dial(aie_client *client, const struct sockaddr_un *address)
{
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno;
    if (connect(fd, (const struct sockaddr *)address, sizeof *address)) {
        int error = errno;
        close(fd);
        return error;
    }
    if (aie__peer_open(&client->lifeline, &client->loop, fd, on_readable, client))
        return ENOMEM;
    aie__pack_hello(&client->loop.packet);
    aie__peer_send(&client->lifeline, -1);
    return 0;
}

void aie__connect(aie_client *client)
{
    const char *denied = NULL;
    for (size_t i = 0; i < client->address_count; i++) {
        int error = dial(client, &client->addresses[i]);
        set_trouble(client, error ? strerror(error) : "no answer");
        if (!error)
            return;
        if (error == EACCES || error == EPERM)
            denied = client->addresses[i].sun_path;
    }
    if (denied)
        refuse_all(client, aie__fail(AIE_ACCESS_DENIED,
                                     "user %u may not use %s; the service's `group` and an "
                                     "engine's `allow` let more users in",
                                     (unsigned)geteuid(), denied));
    connect_later(client);
}
