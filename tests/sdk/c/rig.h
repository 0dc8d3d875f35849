/* What the cases that use a service share. Their arguments are its folder and a scratch file. */
#include "check.h"

#include <dirent.h>
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ECHO, PID, CRASH, HOLD, HISTORY, RAISE, RECODE, SHARE, INODE };

#define TEXT(text) (&(aie_data){.data = (char *)(text), .length = strlen(text)})

/* Runs the event loop until something is so. Only the descriptor wakes it. */
#define UNTIL(condition)                                                                           \
    while (!(condition)) {                                                                         \
        CHECK(poll(&(struct pollfd){aie_client_fd(client), POLLIN, 0}, 1, 30000) == 1);            \
        OK(aie_client_dispatch(client));                                                           \
    }

struct ending {
    int count, code;
    char error[256];
    aie_data output;
};

static aie_client *client;
static int descriptors, worker_deaths, server_deaths;
static char cause[256];

static inline int count_entries(const char *path)
{
    int count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count - 2;
}

static inline int count_mappings(void)
{
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    for (char line[512]; fgets(line, sizeof line, maps);)
        count += strstr(line, "memfd:inferd") != NULL;
    fclose(maps);
    return count;
}

static inline void on_death(const aie_death *death, void *user)
{
    CHECK(user == cause);
    ++*(death->engine ? &worker_deaths : &server_deaths);
    snprintf(cause, sizeof cause, "%s", death->cause);
}

static inline void on_result(aie_result *result, void *user)
{
    struct ending *ending = result->tag;
    CHECK(!user && ++ending->count == 1);
    ending->code = result->code;
    snprintf(ending->error, sizeof ending->error, "%s", result->error);
    ending->output = result->output;
    result->output = (aie_data){0};
}

static inline void begin_with(aie_client_config config)
{
    descriptors = count_entries("/proc/self/fd");
    config.dir = config.dir ? config.dir : arguments[0];
    config.on_service_dead = on_death;
    config.user = cause;
    OK(aie_client_init(&client, &config));
}

static inline aie_session *prepare(const char *engine)
{
    aie_session *session;
    aie_session_config config = {.engine = engine, .on_result = on_result};
    OK(aie_client_prepare_sync(&session, NULL, client, &config, TEXT("abc"), 0));
    return session;
}

static inline aie_session *begin(const char *engine)
{
    begin_with((aie_client_config){0});
    return prepare(engine);
}

static inline void end(void)
{
    struct sigaction pipe_action;
    sigaction(SIGPIPE, NULL, &pipe_action);
    CHECK(pipe_action.sa_handler == SIG_DFL && count_entries("/proc/self/task") == 1);
    OK(aie_client_destroy(client));
    client = NULL;
    CHECK(count_entries("/proc/self/fd") == descriptors && count_mappings() == 0);
}

static inline bool is(aie_data data, const char *text)
{
    return data.length == strlen(text) && !memcmp(data.data, text, data.length);
}

static inline bool answers(aie_session *session, int operation, const char *text)
{
    aie_data output;
    OK(aie_client_process_sync(&output, session, TEXT(text), operation, 0));
    bool same = is(output, text);
    OK(aie_free(client, &output));
    return same;
}

static inline pid_t worker_of(aie_session *session)
{
    aie_data output;
    OK(aie_client_process_sync(&output, session, NULL, PID, 0));
    pid_t pid = atoi(output.data);
    CHECK(pid > 1);
    OK(aie_free(client, &output));
    return pid;
}

/* Keeps the worker busy until `let_go`, and returns the buffer that it has on loan. */
static inline aie_data hold(aie_session *session, struct ending *ending, double timeout)
{
    aie_data gate;
    OK(aie_alloc(&gate, client, strlen(arguments[1]) + 1));
    strcpy(gate.data, arguments[1]);
    OK(aie_client_process(NULL, session, &gate, HOLD, timeout, ending));
    while (access(arguments[1], F_OK))
        usleep(1000);
    return gate;
}

static inline void let_go(void)
{
    CHECK(!unlink(arguments[1]));
}

/* Has the Python side do something, and serves the client meanwhile. */
static inline void ask_python(const char *what)
{
    printf("%s\n", what);
    fflush(stdout);
    struct pollfd fds[] = {{0, POLLIN, 0}, {aie_client_fd(client), POLLIN, 0}};
    while (poll(fds, 2, 30000) > 0 && !fds[0].revents)
        OK(aie_client_dispatch(client));
    CHECK(read(0, &(char){0}, 1) == 1);
}
