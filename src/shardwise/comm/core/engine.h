/* The engine, which runs collectives between processes, through shared memory or over sockets.
 *
 * A "seat" is a process's position among those that the engine joins. Each seat has a ring buffer or a socket to each
 * other seat. A "transfer" is one running collective. It has one or two rounds, and a round is one message to and from
 * every member of its group. To "advance" the engine is to move whatever bytes can be moved without blocking.
 *
 * Messages queue in order at each ring, so a start never waits for space, and whichever thread advances the engine
 * advances every transfer. A message begins with a header that identifies its call. A reader that expected another call
 * stops there, and records the disagreement.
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

/* A run of bytes in one of a transfer's buffers. */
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

/* The start of every message. Sender and receiver are in the same call if the digest and the size match. */
typedef struct {
    uint64_t digest[2];
    int64_t payload_bytes, text_bytes; /* The call's description follows, for error messages. */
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

/* One running collective. It "retires" when its last message has been sent or received. */
typedef struct Transfer {
    struct Transfer *next_retired;
    const Program *program;
    char **buffers;
    uint64_t number;
    int64_t open_messages;
    atomic_bool done;
    void *owner; /* The Python capsule that keeps the program and the tensors alive. */
    Round rounds[2];
} Transfer;

typedef struct {
    Message *first, *last;
} Queue;

/* How others wake a process. `bell` and `help` are futexes: to "ring" one is to increment it and wake its waiters. */
typedef struct {
    _Alignas(128) atomic_uint bell; /* Rung for the seat's sleeping threads when one of its ring buffers changes. */
    atomic_uint sleepers;
    _Alignas(128) atomic_uint help; /* Rung to make the seat's helper thread advance its transfers. */
    atomic_bool unattended;         /* It has open transfers, and no thread is waiting for any. */
} Seat;

/* How many bytes have been written to a ring buffer, and read from it, in all. Both of its ends see these. */
typedef struct {
    _Alignas(128) _Atomic uint64_t written;
    _Alignas(128) _Atomic uint64_t read;
} Cursors;

/* This process's end of a ring buffer, and the messages that wait to be written to it or read from it. */
typedef struct {
    Cursors *cursors;
    char *bytes;
    uint64_t position; /* This end's cursor. */
    uint64_t limit;    /* How far this end may go, by the last reading of the other end's cursor. */
    Queue queue;
} Ring;

/* The socket to one seat. */
typedef struct {
    int socket, error; /* `error` is an errno, once the socket has broken or ended. */
    uint64_t received;
} Link;

typedef struct {
    int seats, own;
    size_t ring_bytes;
    double spin_seconds;
    Seat *seat;
    Ring *outgoing, *incoming; /* By seat. The own incoming ring has only a queue, of local copies. */
    Link *links;               /* By seat, if the others are reached over sockets. */
    const char **parts;        /* Scratch space for the members' operands in a reduction. */
    pthread_mutex_t lock;
    pthread_t helper;
    atomic_bool closing;
    atomic_int waiters;
    uint64_t started;
    _Atomic int64_t open_transfers;
    _Atomic(Transfer *) retired; /* Transfers that are done, whose owners Python has yet to release. */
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
int list_sockets(Engine *engine, struct pollfd *list); /* Lists those that transfers wait for. Returns how many. */

/* waiting.c: threads and sleep. */
int open_engine(Engine *engine, char *segment); /* NULL for sockets. Returns 0 or an errno. */
void close_engine(Engine *engine);
void free_engine(Engine *engine);
void start_transfer(Engine *engine, Transfer *transfer);
bool wait_for(Engine *engine, Transfer *transfer, double seconds); /* NULL stands for every open transfer. */
void wake_seat(Engine *engine, int seat);

#pragma GCC visibility pop
