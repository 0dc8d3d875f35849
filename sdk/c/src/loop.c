#include "loop.h"

#include <errno.h>
#include <math.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#include "error.h"

enum { MAX_TURNS = 256 }; /* in a row, so that a flood cannot keep the caller from its work */

static const double LONGEST_SLEEP = 86400;
static const double LONGEST_POLL = 500e-6, MARGIN = 60e-6;
static const double SLOW_YIELD = 700e-6; /* just under the scheduler's shortest time slice */
static const double SHORTEST_PAUSE = 0.01, LONGEST_PAUSE = 1.0;

static double least(double a, double b)
{
    return a < b ? a : b;
}

double aie__now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int aie__loop_open(struct loop *loop, void (*on_alarm)(void *), void *owner)
{
    loop->alarm = INFINITY;
    loop->on_alarm = on_alarm;
    loop->owner = owner;
    loop->fd = epoll_create1(EPOLL_CLOEXEC);
    loop->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = NULL};
    if (loop->fd < 0 || loop->timer_fd < 0 ||
        epoll_ctl(loop->fd, EPOLL_CTL_ADD, loop->timer_fd, &event))
        return aie__fail(AIE_OUT_OF_MEMORY, "cannot make a client's descriptors: %s",
                         strerror(errno));
    return AIE_SUCCESS;
}

void aie__loop_close(struct loop *loop)
{
    if (loop->fd >= 0)
        close(loop->fd);
    if (loop->timer_fd >= 0)
        close(loop->timer_fd);
}

void aie__wake_by(struct loop *loop, double when)
{
    if (when >= loop->alarm || loop->forked)
        return;
    loop->alarm = least(when, aie__now() + LONGEST_SLEEP);
    time_t seconds = (time_t)loop->alarm;
    long nanoseconds = (long)((loop->alarm - (double)seconds) * 1e9) | 1; /* zero would disarm */
    struct itimerspec time = {.it_value = {.tv_sec = seconds, .tv_nsec = nanoseconds}};
    timerfd_settime(loop->timer_fd, TFD_TIMER_ABSTIME, &time, NULL);
}

/* One event at a time, because serving it may free the peer of any other. */
bool aie__turn(struct loop *loop, double until)
{
    double left = until ? least(until - aie__now(), LONGEST_SLEEP) : 0;
    struct epoll_event event;
    if (epoll_wait(loop->fd, &event, 1, left > 0 ? (int)(left * 1000) + 1 : 0) < 1)
        return false;
    struct peer *peer = event.data.ptr;
    if (!peer) {
        timerfd_settime(loop->timer_fd, 0, &(struct itimerspec){0}, NULL);
        loop->alarm = INFINITY;
        loop->on_alarm(loop->owner);
        return true;
    }
    if (event.events & EPOLLOUT)
        aie__peer_flush(peer);
    if (event.events != EPOLLOUT)
        peer->on_readable(peer->owner);
    return true;
}

void aie__catch_up(struct loop *loop)
{
    for (int i = 0; i < MAX_TURNS && aie__turn(loop, 0); i++)
        continue;
    loop->last_turn = aie__now();
}

static double next_budget(struct spinner *spinner)
{
    double budget = spinner->budget, wanted = 2 * spinner->waited + MARGIN;
    if (spinner->waited > LONGEST_POLL)
        spinner->budget = budget > MARGIN ? budget / 2 : 0;
    else
        spinner->budget = wanted > budget ? wanted : 0.9 * budget + 0.1 * wanted;
    return least(spinner->budget, LONGEST_POLL);
}

/* Waking a sleeping thread takes longer than many models run. Yielding between polls lets the
 * worker run if it shares our core. A yield that comes back late means that other work wants the
 * core; polling would then lose a time slice on every call, so it stops for a while. */
static void spin(struct loop *loop, struct spinner *spinner, const bool *done, double before)
{
    double give_up = before + next_budget(spinner);
    while (!*done && before < give_up) {
        if (!aie__turn(loop, 0))
            sched_yield();
        double now = aie__now();
        if (now - before > SLOW_YIELD) {
            bool again = now - spinner->paused_until < 2 * SHORTEST_PAUSE;
            spinner->pause = again ? least(spinner->pause * 4, LONGEST_PAUSE) : SHORTEST_PAUSE;
            spinner->paused_until = now + spinner->pause;
        }
        before = now;
    }
}

void aie__wait(struct loop *loop, struct spinner *spinner, const bool *done, double until)
{
    double began = aie__now();
    if (spinner && began >= spinner->paused_until)
        spin(loop, spinner, done, began);
    while (!*done && aie__now() < until)
        aie__turn(loop, until);
    loop->last_turn = aie__now();
    if (spinner)
        spinner->waited = loop->last_turn - began;
}
