/* A client's sockets and its one timer, behind one epoll descriptor. */
#ifndef AIE_LOOP_H
#define AIE_LOOP_H

#include "message.h"

struct loop {
    int fd, timer_fd;
    double alarm;     /* when the timer fires */
    double last_turn; /* when the sockets were last looked at */
    bool forked;      /* the kernel's objects are the parent's too, so only close them */
    void (*on_alarm)(void *owner);
    void *owner;
    struct packet packet; /* the message that is being sent */
};

/* A SOCK_SEQPACKET connection that never makes its loop wait. */
struct peer {
    struct loop *loop;
    int fd;
    uint32_t events; /* that epoll watches for */
    bool stalled;    /* the kernel is short of something, and will not say when that is over */
    struct letter *outbox, *last;
    void (*on_readable)(void *owner);
    void *owner;
};

/* What a received message points into. */
struct inbox {
    msgpack_zone *zone;
    char bytes[MAX_MESSAGE];
};

/* How long recent waits took, and so how long the next one polls before it sleeps. */
struct spinner {
    double budget, waited, paused_until, pause;
};

/* Seconds on CLOCK_MONOTONIC. */
double aie__now(void);

/* Whatever this returns, `aie__loop_close` follows. */
int aie__loop_open(struct loop *loop, void (*on_alarm)(void *), void *owner);
void aie__loop_close(struct loop *loop);

/* Has `on_alarm` called by then. That must ask again for every later time that it needs. */
void aie__wake_by(struct loop *loop, double when);

/* Serves one event, waiting for it no longer than `until`, and says whether there was one. */
bool aie__turn(struct loop *loop, double until);

/* Serves the events that are ready. */
void aie__catch_up(struct loop *loop);

/* Serves events until `*done` or `until`. Without a spinner it sleeps at once. */
void aie__wait(struct loop *loop, struct spinner *spinner, const bool *done, double until);

/* Takes over `fd`, also if it fails. */
int aie__peer_open(struct peer *peer, struct loop *loop, int fd, void (*on_readable)(void *),
                   void *owner);
void aie__peer_close(struct peer *peer);
void aie__peer_unwatch(struct peer *peer);

/* Drops what is unsent, and lets the other side read end-of-file. */
void aie__peer_hang_up(struct peer *peer);

/* Sends the loop's packet in its turn, with a copy of `fd` unless that is -1. */
int aie__peer_send(struct peer *peer, int fd);
void aie__peer_flush(struct peer *peer);

/* The last two set the error's text. A message is MISSED if it lay in a descriptor that this
 * process had no room for. */
enum arrival { ARRIVED, NOTHING, END_OF_FILE, MISSED, BROKEN };

/* `fd` is the message's descriptor, which the caller closes, or -1. */
enum arrival aie__peer_receive(struct message *dst, int *fd, struct peer *peer,
                               struct inbox *inbox);

/* For a message that should have had a descriptor. */
int aie__no_descriptor(void);

/* Refuses `what` while there is still room for the descriptors that open sessions will be sent. */
int aie__check_room(const char *what);

#endif
