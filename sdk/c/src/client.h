/* A client's state. Only dispatching, releasing and destroying run the caller's callbacks, so
 * nothing else here is ever entered twice. */
#ifndef AIE_CLIENT_H
#define AIE_CLIENT_H

#include <math.h>
#include <sys/types.h>
#include <sys/un.h>

#include "block.h"
#include "error.h"
#include "loop.h"

enum { MAX_SEGMENTS = 512 }; /* that one side of a session may have shared at a time */

/* How a call ended, a chunk, or that something died. It waits on the client's queue for its
 * callback, unless a waiting caller has it on the stack. */
struct event {
    struct event *next;
    aie_session *session; /* NULL for a death */
    bool queued, ended, is_chunk;
    int code;
    char *text, *engine;
    struct block *result;
    uint64_t request;
    void *tag;
    void (*on_chunk)(aie_result *chunk, void *user);
};

/* An option's value, to be set on every new worker. */
struct setting {
    struct setting *next;
    aie_option option;
    struct payload value;
    char name[];
};

/* The ending and the loan are apart: a call that times out has ended, but its input is lent. */
struct call {
    struct call *next;
    uint64_t id;
    enum op op;
    aie_option option;
    double timeout, until;
    struct payload input;
    struct setting *setting;
    struct event *ending; /* NULL once it has ended */
    bool sent;
    bool overtaken; /* it was sent, and then cancelled for a newer request's sake */
    int losses;     /* workers that died under it */
    uint64_t chunks, taken, untaken_bytes; /* of a stream */
};

/* A session's socket pair with one worker. */
struct link {
    struct link *next;
    aie_client *client;
    aie_session *session; /* NULL once we have left, and only wait for the worker to let go */
    struct call *lent;    /* the calls that it may still read then */
    struct peer peer;
    bool hung_up;
    struct segment *theirs;
    size_t shared_count;
    uint64_t shared[MAX_SEGMENTS];
};

enum state { DETACHED, OPENING, REPLAYING, READY, CLOSED };

/* Each includes the one before it. */
enum loss { NO_LOSS, STATE_LOST, TENSORS_CHANGED };

struct aie_session {
    aie_session *next;
    aie_client *client;
    aie_session_config config;
    char name[4 * MAX_NAME + 1]; /* of the engine, for error messages */
    enum state state;
    uint64_t open_id; /* names the session to the server, anew for each worker */
    struct link *link;
    struct description *descriptions; /* the latest first */
    uint64_t max_in_flight, last_call;
    struct call *calls; /* oldest first; until they are answered, even if they have ended */
    size_t undelivered; /* endings that wait for their callback */
    uint64_t superseded; /* requests that no worker has been told of */
    struct payload prepare_input;
    struct block *prepared;
    struct setting *settings, *next_setting;
    struct call *step; /* the part of the replay that is in flight */
    enum loss untold;  /* what the next call must hear of */
    char *untold_text;
    struct inference *inference; /* the outputs of the latest aie_infer */
    struct spinner spinner;
};

struct aie_client {
    aie_client_config config;
    pid_t pid;
    struct memory memory;
    aie_session *sessions;
    struct link *links;
    struct event *events, *last_event;
    int callbacks; /* that are running */
    bool closing;

    struct sockaddr_un addresses[2];
    size_t address_count;
    struct peer lifeline;
    bool welcomed;
    double retry_at, retry_delay;
    uint64_t last_question;
    char trouble[512]; /* why there is no server */

    struct loop loop;
    struct inbox from_server, from_worker; /* apart, since a death has the links read out */
};

/* client.c */

int aie__check_client(const aie_client *client);
int aie__check_timeout(double *timeout, const aie_client *client);
void aie__queue_event(aie_client *client, struct event *event);
void aie__announce(aie_client *client, const char *engine, const char *cause);

/* Makes the descriptor readable if callbacks are due. Every turn of the loop may undo that. */
void aie__signal_events(aie_client *client);

/* Runs the callbacks that are due for one session. */
void aie__deliver_all(aie_session *session);

/* lifeline.c */

int aie__find_folders(aie_client *client, const char *folder);
void aie__connect(aie_client *client);
void aie__ask_for_worker(aie_session *session);

/* Sets the error for a wait that ran out, if that was for want of a server. */
int aie__absence(const aie_client *client, double waited);

/* link.c */

/* Takes over `fd`, also if it fails. */
int aie__link_open(aie_session *session, int fd);

/* Leaves the worker. The loans of `lent` end when it has closed its end too. */
void aie__link_leave(struct link *link, struct call *lent);
void aie__link_close(struct link *link);
int aie__link_send(struct link *link, const struct call *call);
void aie__link_free_result(struct link *link, uint64_t handle, bool reusable);
void aie__links_retire(aie_client *client, uint64_t segment);

/* Settles every reply that has arrived. */
void aie__read_out(aie_session *session);

/* call.c. Where a function takes a code, the text is that of the latest error. */

void aie__call_free(aie_client *client, struct call *call);
void aie__setting_free(aie_client *client, struct setting *setting);

/* Sends in order the calls that can go now, and ends those that a newer request supersedes. */
void aie__advance(aie_session *session);

/* The worker has answered a call. */
void aie__on_answered(aie_session *session, struct call *call, int code, struct block *result);

/* Gives the caller its outcome. If it has had one, a result is freed. */
void aie__end(aie_client *client, struct call *call, int code, struct block *result);

/* Ends a call that no worker has any more, and frees it. */
void aie__finish(aie_session *session, struct call *call, int code, struct block *result);
struct call *aie__find_call(const aie_session *session, uint64_t id);

/* Ends a request early. `lacks_chunk` says that a chunk of it has been lost already. */
void aie__withdraw(aie_session *session, uint64_t request, int code, bool lacks_chunk);
void aie__cancel_streams(aie_session *session, int code);
void aie__expire_calls(aie_session *session, double now);
int aie__call_sync(aie_data *dst, aie_session *session, enum op op, aie_option option,
                   const aie_data *src, double timeout);

/* infer.c */

void aie__inference_free(aie_client *client, struct inference *inference);

/* recovery.c */

void aie__need_worker(aie_session *session);
void aie__fail_all(aie_session *session, int code);
void aie__on_opened(aie_session *session, const struct message *opened, int fd);
void aie__on_replayed(aie_session *session, int code, struct block *result);
void aie__on_lost(aie_session *session, const struct message *lost);
void aie__on_bye(aie_session *session, const char *reason);
void aie__on_broken(aie_session *session, int code);
void aie__on_server_dead(aie_session *session, const char *cause);

/* stream.c */

/* Takes over `chunk`, also if it fails. */
int aie__on_chunk(aie_session *session, struct call *call, struct block *chunk);

/* Gives the worker credit for a chunk whose callback is next. */
void aie__on_taken(const struct event *chunk);

/* Drops the chunks that wait for their callback. If the stream then lacks one, a good ending that
 * waits too becomes `code`, with the text of the latest error. */
void aie__drop_chunks(aie_session *session, uint64_t request, int code, bool lacks_chunk);

/* session.c */

int aie__describe(aie_session *session, msgpack_object info);

/* Closes without waiting, runs the last callbacks and frees the session. */
void aie__session_close(aie_session *session);

#endif
