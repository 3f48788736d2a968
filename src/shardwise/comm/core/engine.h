/* Collectives between processes, through shared memory or over sockets.
 *
 * Each process has a seat, and a ring of bytes or a socket to each other seat. A transfer is one or two rounds;
 * a round is one message to and from every member. Messages queue in order at each ring, so a start never waits for
 * space, and whoever advances the engine advances every transfer. A message begins with a header that identifies its
 * call: a reader that expected another call stops there.
 */
#pragma once

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Everything in a ring starts on a cache line, so no element straddles the ring's end. */
enum { LINE = 64, MAX_HEADER = 1024 };

typedef struct {
    int64_t buffer, offset, bytes;
} Span;

/* A call, as transports/engine.py encodes it. `words` holds each member's seat; each span's element type; for each
 * round, its op and then, for each member, the spans sent and the spans received; and last, the call's text. */
typedef struct {
    uint64_t digest[2];
    int64_t text_bytes, rounds, members, own, spans;
    int64_t words[];
} Program;

typedef struct {
    uint64_t digest[2];
    int64_t payload_bytes, text_bytes; /* The text follows. */
} Header;

typedef struct Message {
    struct Message *next;
    struct Round *round;
    const Span *spans;
    int64_t member;
    bool past_header;
    int64_t span, offset; /* How far it has been written or read. */
} Message;

typedef struct Round {
    struct Transfer *transfer;
    int64_t op, unreceived;
    Message *sends, *receives;
} Round;

typedef struct Transfer {
    struct Transfer *next_retired;
    const Program *program;
    char **buffers;
    uint64_t number;
    int64_t open_messages;
    atomic_bool done;
    void *owner;
    Round rounds[2];
} Transfer;

typedef struct {
    Message *first, *last;
} Queue;

typedef struct {
    _Alignas(128) atomic_uint bell; /* Rung for the seat's sleepers when one of its rings changes. */
    atomic_uint sleepers;
    _Alignas(128) atomic_uint help; /* Rung to make the seat's helper thread advance its transfers. */
    atomic_bool unattended;         /* It has open transfers, and no thread is waiting for any. */
} Seat;

typedef struct {
    _Alignas(128) _Atomic uint64_t written;
    _Alignas(128) _Atomic uint64_t read;
} Cursors;

typedef struct {
    Cursors *cursors;
    char *bytes;
    uint64_t position; /* This end's cursor. */
    uint64_t limit;    /* How far this end was last seen to be allowed to go. */
    Queue queue;
} Ring;

typedef struct {
    int socket, error; /* An errno, once it has broken or ended. */
    uint64_t received;
} Link;

typedef struct {
    int seats, own;
    size_t ring_bytes;
    double spin_seconds;
    Seat *seat;
    Ring *outgoing, *incoming; /* By seat. The own incoming ring has only a queue, of local copies. */
    Link *links;               /* By seat, if the others are reached over sockets. */
    const char **parts;
    pthread_mutex_t lock;
    pthread_t helper;
    atomic_bool closing;
    atomic_int waiters;
    uint64_t started;
    _Atomic int64_t open_transfers;
    _Atomic(Transfer *) retired; /* Done, but still holding their owner. */
    const Program *disagreeing_program;
    int disagreeing_seat;
    int64_t disagreeing_bytes;
    char disagreeing_text[MAX_HEADER];
} Engine;

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t whole_lines(size_t bytes) { return (bytes + LINE - 1) / LINE * LINE; }

/* Hidden whatever the build flags: libc has an `advance` of its own, which would take the place of ours. */
#pragma GCC visibility push(hidden)

/* rings.c: moving bytes. All but the first three need the engine's lock. */
size_t segment_bytes(int seats, size_t ring_bytes);
Transfer *new_transfer(const Program *program); /* Released with free(). The caller fills in `buffers`. */
const char *program_text(const Program *program);
void attach_rings(Engine *engine, char *segment);
void enqueue(Engine *engine, Transfer *transfer);
bool advance(Engine *engine); /* Moves a bounded amount; false if nothing could move. */
void abandon_all(Engine *engine);
bool holds_up(Engine *engine, int seat, uint64_t last_number);
bool may_send(const Message *message); /* A second round waits for the first. */
Header header_of(const Message *message);
void retire_first(Engine *engine, Ring *ring);

/* sockets.c. All need the lock. */
int connect_seat(Engine *engine, int seat, int socket); /* Returns 0 or an errno. The caller closes the socket, last. */
bool send_over_socket(Engine *engine, int seat);
bool receive_over_socket(Engine *engine, int seat);
int list_sockets(Engine *engine, struct pollfd *list); /* Those that an open transfer waits for. Returns how many. */

/* waiting.c: threads and sleep. */
int open_engine(Engine *engine, char *segment); /* NULL for sockets. Returns 0 or an errno. */
void close_engine(Engine *engine);
void free_engine(Engine *engine);
void start_transfer(Engine *engine, Transfer *transfer);
bool wait_for(Engine *engine, Transfer *transfer, double seconds); /* NULL stands for every open transfer. */
void wake_seat(Engine *engine, int seat);

#pragma GCC visibility pop
