/* Which thread advances the engine, and how threads sleep and wake. engine.h defines the terms.
 *
 * Starts and waits do the work on the caller's thread. A waiter with nothing to do spins, if every rank has a core, and
 * then sleeps on its seat's bell. A seat's transfers are "unattended" if none of its threads is waiting for any. Before
 * a waiter sleeps, it wakes the helper thread of each such seat. So a rank that is computing, or is blocked somewhere
 * else, never holds up a collective that it has already started.
 *
 * Over sockets a peer cannot wake our helper, so the helper always looks after unattended transfers. It sleeps briefly
 * between checks. The kernel's buffers keep the link busy meanwhile, and waking for every packet would take the core
 * from the rank's own work.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "engine.h"

enum { SPINS_PER_YIELD = 256 };
static const double UNTIL_WOKEN = 3600, NAP = 2e-3;
/* A poll must time out soon, since nothing wakes it if another thread ends its transfer or starts a new one. */
static const int MOST_POLL_MILLISECONDS = 5;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void ring_bell(atomic_uint *bell) {
    ++*bell;
    syscall(SYS_futex, bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static void sleep_on(atomic_uint *bell, unsigned last_heard, double seconds) {
    struct timespec limit = {(time_t)seconds, (long)((seconds - (time_t)seconds) * 1e9)};
    syscall(SYS_futex, bell, FUTEX_WAIT, last_heard, &limit, NULL, 0);
}

void wake_seat(Engine *engine, int seat) {
    if (engine->seat[seat].sleepers) ring_bell(&engine->seat[seat].bell);
}

static bool advance_locked(Engine *engine) {
    pthread_mutex_lock(&engine->lock);
    bool moved = !engine->closing && advance(engine);
    pthread_mutex_unlock(&engine->lock);
    return moved;
}

static bool is_done(Engine *engine, Transfer *transfer) { return transfer ? transfer->done : !engine->open_transfers; }

static void poll_sockets(Engine *engine) {
    struct pollfd list[engine->seats];
    pthread_mutex_lock(&engine->lock);
    int count = engine->closing ? 0 : list_sockets(engine, list);
    pthread_mutex_unlock(&engine->lock);
    poll(list, count, MOST_POLL_MILLISECONDS);
}

/* Advances the engine or, if nothing can move, sleeps until a ring buffer changes. Returns whether anything moved.
 * The thread counts itself as a sleeper before it checks the ring buffers, so it cannot miss a change. */
static bool advance_or_sleep(Engine *engine, Transfer *transfer, double seconds, bool ask_for_help) {
    Seat *own = &engine->seat[engine->own];
    own->sleepers++;
    unsigned last_heard = own->bell;
    bool moved = advance_locked(engine);
    if (!moved && !is_done(engine, transfer) && !engine->closing) {
        for (int seat = 0; ask_for_help && seat < engine->seats; seat++)
            if (seat != engine->own && engine->seat[seat].unattended) ring_bell(&engine->seat[seat].help);
        if (engine->links) poll_sockets(engine);
        else sleep_on(&own->bell, last_heard, seconds);
    }
    own->sleepers--;
    return moved;
}

/* Publishes whether this seat's transfers are unattended, and wakes the threads that must know. It needs the lock. */
static void update_attendance(Engine *engine) {
    Seat *own = &engine->seat[engine->own];
    bool unattended = engine->open_transfers && !engine->waiters;
    if (unattended == own->unattended) return;
    own->unattended = unattended;
    if (engine->links) {
        if (unattended) ring_bell(&own->help);
        return;
    }
    /* A peer that fell asleep while we were attending has not asked for help. */
    for (int seat = 0; unattended && seat < engine->seats; seat++)
        if (seat != engine->own) wake_seat(engine, seat);
}

void start_transfer(Engine *engine, Transfer *transfer) {
    pthread_mutex_lock(&engine->lock);
    enqueue(engine, transfer);
    while (advance(engine)) {}
    update_attendance(engine);
    pthread_mutex_unlock(&engine->lock);
}

static void count_waiter(Engine *engine, int change) {
    pthread_mutex_lock(&engine->lock);
    engine->waiters += change;
    update_attendance(engine);
    pthread_mutex_unlock(&engine->lock);
}

bool wait_for(Engine *engine, Transfer *transfer, double seconds) {
    count_waiter(engine, 1);
    double time = now(), deadline = time + seconds, spin_until = time + engine->spin_seconds;
    for (unsigned spins = 1; !is_done(engine, transfer) && !engine->closing && time < deadline; spins++) {
        bool spinning = time < spin_until;
        bool moved = spinning ? advance_locked(engine) : advance_or_sleep(engine, transfer, deadline - time, true);
        time = now();
        if (moved) spin_until = time + engine->spin_seconds;
        else if (spins % SPINS_PER_YIELD) relax();
        else sched_yield(); /* The peer may be queued behind us on this core. */
    }
    count_waiter(engine, -1);
    return is_done(engine, transfer);
}

/* Advances the engine until nothing can move or a waiter takes over. Returns whether anything moved. */
static bool advance_unattended(Engine *engine) {
    for (bool any = false;; any = true) {
        pthread_mutex_lock(&engine->lock);
        bool moved = !engine->closing && !engine->waiters && advance(engine);
        pthread_mutex_unlock(&engine->lock);
        if (!moved) return any;
    }
}

static void help_once(Engine *engine) {
    if (!engine->links) {
        advance_or_sleep(engine, NULL, UNTIL_WOKEN, false);
        return;
    }
    atomic_uint *bell = &engine->seat[engine->own].bell;
    sleep_on(bell, *bell, NAP);
    if (!advance_unattended(engine) && engine->seat[engine->own].unattended) poll_sockets(engine);
}

/* The main loop of the helper thread. */
static void *help_when_asked(void *argument) {
    Engine *engine = argument;
    Seat *own = &engine->seat[engine->own];
    for (;;) {
        unsigned last_heard = own->help;
        if (engine->closing) return NULL;
        while (own->unattended && engine->open_transfers && !engine->closing) help_once(engine);
        count_waiter(engine, 0);
        sleep_on(&own->help, last_heard, UNTIL_WOKEN);
    }
}

int open_engine(Engine *engine, char *segment) {
    engine->outgoing = calloc(2 * engine->seats, sizeof(Ring) + sizeof(char *));
    if (!engine->outgoing) return ENOMEM;
    engine->incoming = engine->outgoing + engine->seats;
    engine->parts = (const char **)(engine->incoming + engine->seats);
    if (segment) {
        attach_rings(engine, segment);
    } else {
        engine->links = calloc(engine->seats, sizeof(Link));
        engine->seat = aligned_alloc(_Alignof(Seat), engine->seats * sizeof(Seat));
        if (!engine->links || !engine->seat) return ENOMEM;
        memset(engine->seat, 0, engine->seats * sizeof(Seat));
    }
    pthread_mutex_init(&engine->lock, NULL);
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous); /* Signals are for Python's threads. */
    int error = pthread_create(&engine->helper, NULL, help_when_asked, engine);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error;
}

/* Stops the helper and retires every open transfer without marking it as done. */
void close_engine(Engine *engine) {
    engine->closing = true;
    ring_bell(&engine->seat[engine->own].help);
    ring_bell(&engine->seat[engine->own].bell);
    pthread_join(engine->helper, NULL);
    pthread_mutex_lock(&engine->lock);
    abandon_all(engine);
    pthread_mutex_unlock(&engine->lock);
}

void free_engine(Engine *engine) {
    for (int seat = 0; engine->links && seat < engine->seats; seat++) free(engine->incoming[seat].cursors);
    if (engine->links) free(engine->seat);
    free(engine->links);
    free(engine->outgoing);
}
