#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "error.h"
#include "loop.h"

enum { SPARE_DESCRIPTORS = 32 };

static const double STALL_TIME = 0.01;
static const unsigned char SPILLED = 0xc0; /* a long message, which is in the last descriptor */

struct letter {
    struct letter *next;
    int fd;
    size_t size;
    char bytes[];
};

union rights {
    struct cmsghdr header;
    char space[CMSG_SPACE(2 * sizeof(int))];
};

static int watch(struct peer *peer, int operation, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = peer};
    peer->events = events;
    return peer->loop->forked ? 0 : epoll_ctl(peer->loop->fd, operation, peer->fd, &event);
}

static void watch_for_room(struct peer *peer)
{
    uint32_t events = peer->outbox && !peer->stalled ? EPOLLIN | EPOLLOUT : EPOLLIN;
    if (peer->events && peer->events != events)
        watch(peer, EPOLL_CTL_MOD, events);
}

int aie__peer_open(struct peer *peer, struct loop *loop, int fd, void (*on_readable)(void *),
                   void *owner)
{
    *peer = (struct peer){.loop = loop, .fd = fd, .on_readable = on_readable, .owner = owner};
    if (!watch(peer, EPOLL_CTL_ADD, EPOLLIN))
        return AIE_SUCCESS;
    int code = aie__fail(AIE_OUT_OF_MEMORY, "cannot watch a socket: %s", strerror(errno));
    aie__peer_close(peer);
    return code;
}

void aie__peer_unwatch(struct peer *peer)
{
    if (peer->events)
        watch(peer, EPOLL_CTL_DEL, 0);
}

static void drop_letter(struct peer *peer)
{
    struct letter *letter = peer->outbox;
    peer->outbox = letter->next;
    if (letter->fd >= 0)
        close(letter->fd);
    free(letter);
}

void aie__peer_hang_up(struct peer *peer)
{
    while (peer->outbox)
        drop_letter(peer);
    watch_for_room(peer);
    if (!peer->loop->forked) /* closing is not enough, since a child may hold a copy */
        shutdown(peer->fd, SHUT_WR);
}

void aie__peer_close(struct peer *peer)
{
    aie__peer_unwatch(peer);
    aie__peer_hang_up(peer);
    close(peer->fd);
    peer->fd = -1;
}

/* False means later. If the other side is gone, the reading side is about to find that. */
static bool transmit(struct peer *peer, char *bytes, size_t size, int fd)
{
    union rights rights = {0};
    struct iovec body = {bytes, size};
    struct msghdr header = {.msg_iov = &body, .msg_iovlen = 1};
    if (fd >= 0) {
        rights.header.cmsg_level = SOL_SOCKET;
        rights.header.cmsg_type = SCM_RIGHTS;
        rights.header.cmsg_len = CMSG_LEN(sizeof fd);
        memcpy(CMSG_DATA(&rights.header), &fd, sizeof fd);
        header.msg_control = &rights;
        header.msg_controllen = CMSG_SPACE(sizeof fd);
    }
    bool sent = sendmsg(peer->fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
    bool later = !sent && errno != EPIPE && errno != ECONNRESET;
    peer->stalled = later && errno != EAGAIN;
    if (peer->stalled)
        aie__wake_by(peer->loop, aie__now() + STALL_TIME);
    return !later;
}

void aie__peer_flush(struct peer *peer)
{
    while (peer->outbox &&
           transmit(peer, peer->outbox->bytes, peer->outbox->size, peer->outbox->fd))
        drop_letter(peer);
    watch_for_room(peer);
}

int aie__peer_send(struct peer *peer, int fd)
{
    struct packet *packet = &peer->loop->packet;
    if (peer->loop->forked || (!peer->outbox && transmit(peer, packet->bytes, packet->size, fd)))
        return AIE_SUCCESS;
    struct letter *letter = malloc(sizeof *letter + packet->size);
    if (!letter)
        return aie__no_memory();
    letter->next = NULL;
    letter->size = packet->size;
    letter->fd = fd < 0 ? -1 : fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (fd >= 0 && letter->fd < 0) {
        free(letter);
        return aie__no_descriptor();
    }
    memcpy(letter->bytes, packet->bytes, packet->size);
    *(peer->outbox ? &peer->last->next : &peer->outbox) = letter;
    peer->last = letter;
    watch_for_room(peer);
    return AIE_SUCCESS;
}

int aie__no_descriptor(void)
{
    return aie__fail(AIE_OUT_OF_MEMORY,
                     "process %d has reached its limit on open files (ulimit -n)", (int)getpid());
}

/* The free numbers are mostly the highest, and poll marks them without taking any. */
int aie__check_room(const char *what)
{
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    int next = limit.rlim_cur < INT_MAX ? (int)limit.rlim_cur : INT_MAX, spare = 0;
    while (next && spare < SPARE_DESCRIPTORS) {
        struct pollfd fds[SPARE_DESCRIPTORS];
        nfds_t count = 0;
        while (next && count < SPARE_DESCRIPTORS)
            fds[count++] = (struct pollfd){.fd = --next};
        poll(fds, count, 0);
        while (count)
            spare += fds[--count].revents == POLLNVAL;
    }
    if (spare >= SPARE_DESCRIPTORS)
        return AIE_SUCCESS;
    return aie__fail(AIE_OUT_OF_MEMORY,
                     "process %d has room for only %d more open files, and %s needs %d; close "
                     "some, or raise the limit (ulimit -n)",
                     (int)getpid(), spare, what, SPARE_DESCRIPTORS);
}

static int parse_spilled(struct message *dst, msgpack_zone *zone, int fd)
{
    struct stat file;
    char *bytes = fstat(fd, &file) ? NULL : aie__zone_alloc(zone, (size_t)file.st_size, 1);
    if (!bytes || pread(fd, bytes, (size_t)file.st_size, 0) != file.st_size)
        return aie__fail(AIE_PROTOCOL_ERROR, "cannot read a long message");
    return aie__parse(dst, zone, bytes, (size_t)file.st_size);
}

enum arrival aie__peer_receive(struct message *dst, int *fd, struct peer *peer, struct inbox *inbox)
{
    union rights rights;
    struct iovec body = {inbox->bytes, sizeof inbox->bytes};
    struct msghdr header = {
        .msg_iov = &body, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    ssize_t size;
    *fd = -1;
    do /* A reset is reported once, ahead of the packets that the peer sent before it died. */
        size = recvmsg(peer->fd, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    while (size < 0 && errno == ECONNRESET);
    if (size <= 0)
        return size ? NOTHING : END_OF_FILE;

    int fds[2], code;
    size_t count = header.msg_controllen ? (rights.header.cmsg_len - CMSG_LEN(0)) / sizeof(int) : 0;
    memcpy(fds, CMSG_DATA(&rights.header), count * sizeof(int));
    bool spilled = size == 1 && (unsigned char)inbox->bytes[0] == SPILLED;
    enum arrival failure = BROKEN;
    msgpack_zone_clear(inbox->zone);
    if (header.msg_flags & MSG_TRUNC) {
        code = aie__fail(AIE_PROTOCOL_ERROR, "a message is longer than %d bytes", MAX_MESSAGE);
    } else if (spilled && header.msg_flags & MSG_CTRUNC) {
        code = aie__no_descriptor();
        failure = MISSED;
    } else if (spilled && count) {
        code = parse_spilled(dst, inbox->zone, fds[--count]);
        close(fds[count]);
    } else {
        code = aie__parse(dst, inbox->zone, inbox->bytes, (size_t)size);
    }
    while (count > (code ? 0u : 1u))
        close(fds[--count]);
    if (count)
        *fd = fds[0];
    return code ? failure : ARRIVED;
}
