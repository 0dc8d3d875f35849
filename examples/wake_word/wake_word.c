/* A wake-word daemon: 16 kHz mono PCM on standard input, and a line for each word that it hears.
 *
 *     cc wake_word.c $(pkg-config --cflags --libs aie) -o wake_word
 *     arecord -q -t raw -f S16_LE -r 16000 -c 1 | ./wake_word kws
 *
 * One thread, and one poll loop for the microphone and the client. When a worker or the server
 * dies, the audio in flight is lost and the library prepares the session again.
 */
#define _POSIX_C_SOURCE 200809L

#include <aie.h>
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

enum { CHUNK = 3200 /* bytes: 0.1 s */, MAX_IN_FLIGHT = 8, END_OF_STREAM = 1 };

struct daemon {
    aie_session *session;
    char pcm[CHUNK];
    size_t filled;
    int in_flight;
    bool ended, failed;
};

static void on_service_dead(const aie_death *death, void *user)
{
    (void)user;
    fprintf(stderr, "%s; listening on\n", death->cause);
}

/* A death or a delay passes, and costs one chunk. Anything else would only happen again. */
static void on_error(struct daemon *daemon, int code, const char *text)
{
    bool passes = code == AIE_WORKER_DIED || code == AIE_STATE_LOST || code == AIE_QUEUE_FULL ||
                  code == AIE_SA_SERVICE_EXCEPTION || code == AIE_SYNC_MSG_TIMEOUT;
    if (!daemon->failed)
        fprintf(stderr, "%s%s\n", passes ? "lost some audio: " : "", text);
    daemon->failed |= !passes;
}

/* A result has three values for each word: its label, its score and its time. */
static void on_result(aie_result *result, void *user)
{
    struct daemon *daemon = user;
    aie_values values;
    daemon->in_flight--;
    if (result->code) {
        on_error(daemon, result->code, result->error);
    } else if (aie_decode(&values, &result->output)) {
        on_error(daemon, AIE_FAILURE, aie_last_error());
    } else {
        for (size_t i = 0; i + 2 < values.count; i += 3) {
            const aie_value *label = &values.items[i], *score = label + 1;
            if (label->kind == AIE_TEXT && score->kind == AIE_REAL)
                printf("%s %.2f\n", (const char *)label->bytes.data, score->real);
        }
        fflush(stdout);
        aie_values_free(&values);
    }
}

/* Only whole chunks are sent, so that losing one never cuts a sample in two. */
static void on_audio(struct daemon *daemon)
{
    ssize_t size = read(STDIN_FILENO, daemon->pcm + daemon->filled, CHUNK - daemon->filled);
    if (size < 0) {
        if (errno != EINTR && errno != EAGAIN) {
            perror("standard input");
            daemon->failed = true;
        }
        return;
    }
    daemon->filled += (size_t)size;
    daemon->ended = size == 0;
    if (daemon->filled < CHUNK && !daemon->ended)
        return;
    aie_data chunk = aie_bytes(daemon->pcm, daemon->filled);
    int code, operation = daemon->ended ? END_OF_STREAM : 0;
    do /* AIE_STATE_LOST says that a new stream begins, and that this chunk was not sent. */
        code = aie_client_process(NULL, daemon->session, &chunk, operation, 0, NULL);
    while (code == AIE_STATE_LOST);
    daemon->filled = 0;
    if (code)
        on_error(daemon, code, aie_last_error());
    else
        daemon->in_flight++;
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: wake_word ENGINE < PCM\n");
        return 2;
    }
    struct daemon daemon = {0};
    aie_client *client;
    aie_session_config config = {.engine = argv[1], .on_result = on_result, .user = &daemon};
    if (aie_client_init(&client, &(aie_client_config){.on_service_dead = on_service_dead}) ||
        aie_client_prepare(&daemon.session, client, &config, NULL))
        on_error(&daemon, AIE_FAILURE, aie_last_error());

    while (!daemon.failed && (!daemon.ended || daemon.in_flight)) {
        bool listening = !daemon.ended && daemon.in_flight < MAX_IN_FLIGHT;
        struct pollfd fds[] = {{aie_client_fd(client), POLLIN, 0},
                               {listening ? STDIN_FILENO : -1, POLLIN, 0}};
        poll(fds, 2, -1);
        if (fds[0].revents)
            aie_client_dispatch(client);
        if (fds[1].revents)
            on_audio(&daemon);
    }
    aie_client_destroy(client);
    return daemon.failed;
}
