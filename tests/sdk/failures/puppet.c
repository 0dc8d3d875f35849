/* A client of libaie that does what its standard input says, one line at a time.
 *
 * It runs only between a command and its report, and its clock moves only on command. For that,
 * the linker's --wrap puts the functions below in the place of the system's.
 */
#include "../c/check.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

enum { UNENDED = 1 };

static struct record {
    char name[16];
    int code;
    uint64_t request;
    aie_data input;
} records[256];
static size_t record_count;
static aie_client *client;
static aie_session *session;
static int timer;
static double now = 1000, alarm_time;

static void ring_if_due(void)
{
    eventfd_read(timer, &(eventfd_t){0});
    if (alarm_time && alarm_time <= now)
        eventfd_write(timer, 1);
}

int __wrap_clock_gettime(clockid_t clock, struct timespec *dst)
{
    *dst = (struct timespec){.tv_sec = (time_t)now};
    return clock != CLOCK_MONOTONIC;
}

int __wrap_timerfd_create(void)
{
    return timer = eventfd(0, EFD_NONBLOCK);
}

int __wrap_timerfd_settime(int fd, int flags, const struct itimerspec *time)
{
    CHECK(fd == timer && (flags == TFD_TIMER_ABSTIME || !time->it_value.tv_nsec));
    alarm_time = time->it_value.tv_sec + time->it_value.tv_nsec * 1e-9;
    ring_if_due();
    return 0;
}

/* Reports on each call, and returns the next command's verb. Any command may move the clock. */
static const char *converse(const char *state, char *name)
{
    static char verb[16];
    int seconds;
    printf("%s", state);
    for (struct record *each = records; each < records + record_count; each++)
        printf(" %s:%d:%d", each->name, each->code, aie_is_lent(client, &each->input));
    printf("\n");
    fflush(stdout);
    CHECK(scanf("%15s %15s %d", verb, name, &seconds) == 3);
    now += seconds;
    ring_if_due();
    return verb;
}

int __real_epoll_wait(int fd, struct epoll_event *events, int count, int timeout);

int __wrap_epoll_wait(int fd, struct epoll_event *events, int count, int timeout)
{
    int ready = __real_epoll_wait(fd, events, count, 0);
    if (!ready && timeout)
        CHECK(!strcmp(converse("waiting", (char[16]){0}), "serve"));
    return ready;
}

static void on_result(aie_result *result, void *user)
{
    struct record *record = result->tag;
    CHECK(!user && record->code == UNENDED);
    record->code = result->code;
}

static void on_chunk(aie_result *chunk, void *user)
{
    struct record *record = chunk->tag;
    CHECK(!user && record->code == UNENDED && chunk->output.length == 1);
}

static void start(const char *verb, const char *name)
{
    CHECK(record_count < COUNT(records));
    struct record *record = &records[record_count++];
    strcpy(record->name, name);
    record->code = UNENDED;
    if (!strcmp(verb, "set")) {
        record->code = aie_client_set_option_sync(session, (aie_option){record->name, 0}, NULL, 0);
    } else if (!strcmp(verb, "close")) {
        record->code = aie_client_release_sync(session, NULL, 0);
    } else {
        double timeout = strcmp(verb, "call") ? 1000 : 0;
        OK(aie_alloc(&record->input, client, 1));
        uint64_t *id = &record->request;
        aie_data *input = &record->input;
        int code = strcmp(verb, "stream")
                       ? aie_client_process(id, session, input, *name, timeout, record)
                       : aie_client_stream(id, session, input, *name, timeout, on_chunk, record);
        record->code = code ? code : record->code;
    }
}

CASE(obey)
{
    aie_session_config config = {"engine", .latest_only = atoi(arguments[1]), .no_poll = true,
                                 .on_result = on_result};
    OK(aie_client_init(&client, &(aie_client_config){.dir = arguments[0], .timeout = INFINITY}));
    OK(aie_client_prepare(&session, client, &config, NULL));
    char name[16];
    for (const char *verb; strcmp(verb = converse("idle", name), "quit");) {
        if (!strcmp(verb, "cancel")) {
            for (size_t i = 0; i < record_count; i++)
                if (!strcmp(records[i].name, name))
                    OK(aie_client_cancel(session, records[i].request));
        } else if (strcmp(verb, "serve")) {
            start(verb, name);
        }
        while (poll(&(struct pollfd){aie_client_fd(client), POLLIN, 0}, 1, 0))
            OK(aie_client_dispatch(client));
    }
    OK(aie_client_destroy(client));
}
