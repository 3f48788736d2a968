/* Sends and receives over sockets. The stream holds the same bytes as a shared ring would, and is read into a ring
 * that is private to this process. engine.h defines the terms.
 *
 * A message is sent at once, from its tensors, whether or not the peer has started the call. So the kernel does most of
 * a transfer while both ranks compute.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "engine.h"

enum { MOST_PARTS = 64 };
static const char PADDING[LINE];

int connect_seat(Engine *engine, int seat, int socket) {
    Ring *ring = &engine->incoming[seat];
    if (ring->cursors) return EISCONN;
    if (!(ring->cursors = aligned_alloc(_Alignof(Cursors), sizeof(Cursors) + engine->ring_bytes))) return ENOMEM;
    ring->cursors->written = ring->cursors->read = 0;
    ring->bytes = (char *)(ring->cursors + 1);
    engine->links[seat].socket = socket;
    return 0;
}

static bool is_open(Engine *engine, int seat) { return engine->incoming[seat].cursors && !engine->links[seat].error; }

/* Takes the result of a send or receive, and returns whether any bytes moved. Records why, if the socket has ended. */
static bool has_moved(Link *link, ssize_t count) {
    if (!count) link->error = ECONNRESET;
    if (count < 0 && errno != EAGAIN && errno != EINTR) link->error = errno;
    return count > 0;
}

/* The parts of a message for one sendmsg(), less the first `skip` bytes, which have been sent already. */
typedef struct {
    struct iovec parts[MOST_PARTS];
    size_t count, skip, total;
} Gather;

static void add_part(Gather *gather, const void *start, size_t bytes) {
    size_t skipped = smaller(gather->skip, bytes);
    gather->skip -= skipped;
    gather->total += bytes;
    if (skipped < bytes && gather->count < MOST_PARTS)
        gather->parts[gather->count++] = (struct iovec){(char *)start + skipped, bytes - skipped};
}

static void add_padded(Gather *gather, const void *start, size_t bytes) {
    add_part(gather, start, bytes);
    add_part(gather, PADDING, whole_lines(gather->total) - gather->total);
}

bool send_over_socket(Engine *engine, int seat) {
    Message *message = engine->outgoing[seat].queue.first;
    if (!message || !may_send(message) || !is_open(engine, seat)) return false;
    Transfer *transfer = message->round->transfer;
    Header header = header_of(message);
    Gather gather = {.skip = message->offset};
    add_part(&gather, &header, sizeof header);
    add_padded(&gather, program_text(transfer->program), header.text_bytes);
    for (const Span *span = message->spans; span < message->spans + transfer->program->spans; span++)
        add_padded(&gather, transfer->buffers[span->buffer] + span->offset, span->bytes);
    struct msghdr parts = {.msg_iov = gather.parts, .msg_iovlen = gather.count};
    ssize_t sent = sendmsg(engine->links[seat].socket, &parts, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (!has_moved(&engine->links[seat], sent)) return false;
    if ((size_t)(message->offset += sent) == gather.total) retire_first(engine, &engine->outgoing[seat]);
    return true;
}

/* How many bytes may be received in one piece. While no call expects a message, the bytes stay with the kernel. */
static size_t room(Engine *engine, int seat) {
    Ring *ring = &engine->incoming[seat];
    if (!ring->queue.first || !is_open(engine, seat)) return 0;
    uint64_t received = engine->links[seat].received, size = engine->ring_bytes;
    return smaller(size - (received - ring->position), size - received % size);
}

bool receive_over_socket(Engine *engine, int seat) {
    Link *link = &engine->links[seat];
    Ring *ring = &engine->incoming[seat];
    size_t wanted = room(engine, seat);
    if (!wanted) return false;
    ssize_t count = recv(link->socket, ring->bytes + link->received % engine->ring_bytes, wanted, MSG_DONTWAIT);
    if (!has_moved(link, count)) return false;
    ring->cursors->written = (link->received += count) / LINE * LINE;
    return true;
}

int list_sockets(Engine *engine, struct pollfd *list) {
    int count = 0;
    for (int seat = 0; seat < engine->seats; seat++) {
        Message *message = engine->outgoing[seat].queue.first;
        bool sends = message && may_send(message) && is_open(engine, seat);
        short events = (sends ? POLLOUT : 0) | (room(engine, seat) ? POLLIN : 0);
        if (events) list[count++] = (struct pollfd){engine->links[seat].socket, events, 0};
    }
    return count;
}
