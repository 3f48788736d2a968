/* Moves the queued messages into and out of the ring buffers. Nothing here blocks. engine.h defines the terms. */
#include <stdlib.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "engine.h"
#include "reduce.h"

/* Writing and reading alternate in pieces of this size, so an input is still in cache when it is reduced. */
enum { PIECE = 128 * 1024, UNCACHED_PIECE = 32 * 1024 };

static const int64_t *seats_of(const Program *program) { return program->words; }
static const int64_t *elements_of(const Program *program) { return program->words + program->members; }

static const int64_t *round_words(const Program *program, int64_t round) {
    int64_t words_per_round = 1 + program->members * 2 * program->spans * (sizeof(Span) / sizeof(int64_t));
    return elements_of(program) + program->spans + round * words_per_round;
}

const char *program_text(const Program *program) { return (const char *)round_words(program, program->rounds); }

static size_t control_bytes(int seats) { return seats * sizeof(Seat) + (size_t)seats * seats * sizeof(Cursors); }

size_t segment_bytes(int seats, size_t ring_bytes) {
    return control_bytes(seats) + (size_t)seats * (seats - 1) * ring_bytes;
}

static Ring ring_between(Engine *engine, char *segment, size_t from, size_t to) {
    size_t seats = engine->seats, index = from * (seats - 1) + to - (to > from);
    return (Ring){
        .cursors = (Cursors *)(engine->seat + seats) + from * seats + to,
        .bytes = from == to ? NULL : segment + control_bytes(seats) + index * engine->ring_bytes,
    };
}

void attach_rings(Engine *engine, char *segment) {
    engine->seat = (Seat *)segment;
    for (int seat = 0; seat < engine->seats; seat++) {
        engine->outgoing[seat] = ring_between(engine, segment, engine->own, seat);
        engine->incoming[seat] = ring_between(engine, segment, seat, engine->own);
    }
}

Transfer *new_transfer(const Program *program) {
    int64_t members = program->members, spans = program->spans, messages = program->rounds * 2 * members;
    Transfer *transfer = calloc(1, sizeof(Transfer) + messages * sizeof(Message) + 2 * spans * sizeof(char *));
    if (!transfer) return NULL;
    Message *message = (Message *)(transfer + 1);
    transfer->program = program;
    transfer->buffers = (char **)(message + messages);
    for (int64_t index = 0; index < program->rounds; index++, message += 2 * members) {
        const int64_t *words = round_words(program, index);
        Round *round = &transfer->rounds[index];
        *round = (Round){.transfer = transfer, .op = words[0], .sends = message, .receives = message + members};
        for (int64_t member = 0; member < members; member++) {
            const Span *sent = (const Span *)(words + 1) + member * 2 * spans;
            round->sends[member] = (Message){.round = round, .spans = sent, .member = member};
            round->receives[member] = (Message){.round = round, .spans = sent + spans, .member = member};
        }
    }
    return transfer;
}

static void append(Queue *queue, Message *message) {
    *(queue->first ? &queue->last->next : &queue->first) = message;
    queue->last = message;
    message->round->transfer->open_messages++;
}

void enqueue(Engine *engine, Transfer *transfer) {
    const Program *program = transfer->program;
    transfer->number = ++engine->started;
    engine->open_transfers++;
    for (Round *round = transfer->rounds; round < transfer->rounds + program->rounds; round++) {
        for (int64_t member = 0; member < program->members; member++) {
            int64_t seat = seats_of(program)[member];
            if (member != program->own) append(&engine->outgoing[seat].queue, &round->sends[member]);
            /* A reduction reads this rank's part in place, and leaves it where a second round wants it. */
            if (member == program->own && transfer->rounds[0].op != COPY) continue;
            append(&engine->incoming[seat].queue, &round->receives[member]);
            round->unreceived++;
        }
    }
}

/* Takes the first message off the ring's queue. If that was its transfer's last, the transfer retires. */
void retire_first(Engine *engine, Ring *ring) {
    Transfer *transfer = ring->queue.first->round->transfer;
    ring->queue.first = ring->queue.first->next;
    if (--transfer->open_messages) return;
    if (!engine->closing) {
        engine->open_transfers--;
        transfer->done = true;
    }
    transfer->next_retired = engine->retired;
    while (!atomic_compare_exchange_weak(&engine->retired, &transfer->next_retired, transfer)) {}
}

void abandon_all(Engine *engine) {
    engine->disagreeing_program = NULL;
    for (int seat = 0; seat < engine->seats; seat++) {
        while (engine->outgoing[seat].queue.first) retire_first(engine, &engine->outgoing[seat]);
        while (engine->incoming[seat].queue.first) retire_first(engine, &engine->incoming[seat]);
    }
}

static void retire_received(Engine *engine, Ring *ring) {
    ring->queue.first->round->unreceived--;
    retire_first(engine, ring);
}

/* The peer's cursor is read only when the last reading has run out, which saves a cache miss. */
static size_t writable(Engine *engine, Ring *ring, size_t wanted) {
    if (ring->limit - ring->position < wanted) ring->limit = ring->cursors->read + engine->ring_bytes;
    return ring->limit - ring->position;
}

static size_t readable(Ring *ring, size_t wanted) {
    if (ring->limit - ring->position < wanted && ring->cursors) ring->limit = ring->cursors->written;
    return ring->limit - ring->position;
}

/* The address that lies `ahead` bytes past this end's position in the ring. */
static char *at(Engine *engine, Ring *ring, size_t ahead) {
    return ring->bytes + ((ring->position + ahead) & (engine->ring_bytes - 1));
}

static size_t before_end(Engine *engine, Ring *ring) { return ring->bytes + engine->ring_bytes - at(engine, ring, 0); }

/* Steps past the message's finished spans, and returns the size of its next piece, or 0 at its end. */
static size_t next_piece(Message *message) {
    int64_t spans = message->round->transfer->program->spans;
    while (message->span < spans && message->offset == message->spans[message->span].bytes) {
        message->span++;
        message->offset = 0;
    }
    return message->span == spans ? 0 : smaller(message->spans[message->span].bytes - message->offset, PIECE);
}

/* The address in the tensors of `message` at the span and offset that `progress` has reached. */
static char *address(const Message *message, const Message *progress) {
    const Span *span = &message->spans[progress->span];
    return message->round->transfer->buffers[span->buffer] + span->offset + progress->offset;
}

static int64_t payload_bytes(const Message *message) {
    int64_t total = 0;
    for (int64_t span = 0; span < message->round->transfer->program->spans; span++) total += message->spans[span].bytes;
    return total;
}

static size_t header_bytes(int64_t text_bytes) { return whole_lines(sizeof(Header) + text_bytes); }

Header header_of(const Message *message) {
    const Program *program = message->round->transfer->program;
    return (Header){{program->digest[0], program->digest[1]}, payload_bytes(message), program->text_bytes};
}

bool may_send(const Message *message) {
    const Round *first = message->round->transfer->rounds;
    return message->round == first || !first->unreceived;
}

static bool write_header(Engine *engine, Ring *ring, Message *message) {
    const Program *program = message->round->transfer->program;
    size_t size = header_bytes(program->text_bytes);
    if (!may_send(message) || writable(engine, ring, size) < size) return false;
    Header *header = (Header *)at(engine, ring, 0);
    *header = header_of(message);
    size_t unwrapped = smaller(program->text_bytes, before_end(engine, ring) - sizeof(Header));
    memcpy(header + 1, program_text(program), unwrapped);
    memcpy(ring->bytes, program_text(program) + unwrapped, program->text_bytes - unwrapped);
    ring->position += size;
    return message->past_header = true;
}

/* Whether a whole header has arrived. Over a socket, its text may come later than its first cache line. */
static bool has_header(Engine *engine, Ring *ring) {
    if (!readable(ring, LINE)) return false;
    size_t size = header_bytes(((const Header *)at(engine, ring, 0))->text_bytes);
    return readable(ring, size) >= size;
}

/* Consumes the next header if it matches the expected message. If it does not, records the first disagreement. */
static bool read_header(Engine *engine, int seat, Message *message) {
    Ring *ring = &engine->incoming[seat];
    if (!has_header(engine, ring)) return false;
    const Program *program = message->round->transfer->program;
    const Header *header = (const Header *)at(engine, ring, 0);
    if (!memcmp(header->digest, program->digest, sizeof header->digest) &&
        header->payload_bytes == payload_bytes(message)) {
        ring->position += header_bytes(header->text_bytes);
        return message->past_header = true;
    }
    if (!engine->disagreeing_program) {
        engine->disagreeing_program = program;
        engine->disagreeing_seat = seat;
        engine->disagreeing_bytes = smaller(header->text_bytes, MAX_HEADER);
        for (int64_t i = 0; i < engine->disagreeing_bytes; i++)
            engine->disagreeing_text[i] = *at(engine, ring, sizeof(Header) + i);
    }
    return false;
}

/* Large pieces bypass this core's cache. Between cores that share none, a peer reads memory twice as fast as it takes
 * lines from another cache; between cores that do, little is lost. */
static void copy_into_ring(char *to, const char *from, size_t bytes) {
    size_t done = 0;
#ifdef __SSE2__
    if (bytes >= UNCACHED_PIECE) {
        for (; done + LINE <= bytes; done += LINE)
            for (size_t i = done; i < done + LINE; i += sizeof(__m128i))
                _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
        _mm_sfence();
    }
#endif
    memcpy(to + done, from + done, bytes - done);
}

static bool send_some(Engine *engine, int seat) {
    Ring *ring = &engine->outgoing[seat];
    uint64_t before = ring->position;
    Message *message;
    while ((message = ring->queue.first) && (message->past_header || write_header(engine, ring, message))) {
        size_t size = next_piece(message);
        if (!size) {
            retire_first(engine, ring);
            continue;
        }
        size = smaller(smaller(size, before_end(engine, ring)), writable(engine, ring, size));
        if (!size || ring->position - before >= PIECE) break;
        copy_into_ring(at(engine, ring, 0), address(message, message), size);
        message->offset += size;
        ring->position += whole_lines(size);
    }
    if (ring->position == before) return false;
    ring->cursors->written = ring->position;
    wake_seat(engine, seat);
    return true;
}

/* Publishes how far we have read, so that the writer can reuse that space. */
static void release_read(Engine *engine, int seat) {
    engine->incoming[seat].cursors->read = engine->incoming[seat].position;
    wake_seat(engine, seat);
}

static size_t arrived(Engine *engine, Ring *ring, size_t size) {
    return smaller(smaller(size, before_end(engine, ring)), readable(ring, size));
}

static bool copy_piece(Engine *engine, int seat, Message *message) {
    Ring *ring = &engine->incoming[seat];
    size_t size = next_piece(message);
    if (size && seat == engine->own) {
        memcpy(address(message, message), address(&message->round->sends[message->member], message), size);
    } else if (size) {
        if (!(size = arrived(engine, ring, size))) return false;
        memcpy(address(message, message), at(engine, ring, 0), size);
        ring->position += whole_lines(size);
        release_read(engine, seat);
    }
    message->offset += size;
    if (!next_piece(message)) retire_received(engine, ring);
    return true;
}

/* Reduces as much as has come from every member, straight out of the rings. Our own message records the progress. */
static bool reduce_piece(Engine *engine, Round *round) {
    const Program *program = round->transfer->program;
    const int64_t *seats = seats_of(program);
    Message *progress = &round->receives[program->own];
    size_t wanted = next_piece(progress), size = wanted;
    for (int64_t member = 0; member < program->members; member++) {
        if (member == program->own) continue;
        if (!round->receives[member].past_header) return false;
        size = arrived(engine, &engine->incoming[seats[member]], size);
        engine->parts[member] = at(engine, &engine->incoming[seats[member]], 0);
    }
    if (wanted && !size) return false;
    if (size) {
        engine->parts[program->own] = address(&round->sends[program->own], progress);
        enum Element element = elements_of(program)[progress->span];
        reduce(round->op, element, address(progress, progress), engine->parts, program->members, size);
        progress->offset += size;
    }
    int64_t members = program->members, own = program->own;
    bool finished = !next_piece(progress);
    for (int64_t member = 0; member < members; member++) {
        if (member == own) continue;
        engine->incoming[seats[member]].position += whole_lines(size);
        release_read(engine, seats[member]);
    }
    /* Once its last message retires, another thread may free the transfer and its program. */
    for (int64_t step = 1; finished && step < members; step++)
        retire_received(engine, &engine->incoming[seats[(own + step) % members]]);
    return true;
}

static bool receive_some(Engine *engine, int seat) {
    Message *message = engine->incoming[seat].queue.first;
    if (!message) return false;
    bool new_header = seat != engine->own && !message->past_header;
    if (new_header) {
        if (!read_header(engine, seat, message)) return false;
        release_read(engine, seat);
    }
    bool moved = message->round->op == COPY ? copy_piece(engine, seat, message) : reduce_piece(engine, message->round);
    return moved || new_header;
}

bool advance(Engine *engine) {
    bool moved = false;
    for (int step = 1; step < engine->seats; step++) {
        int seat = (engine->own + step) % engine->seats;
        moved |= engine->links ? send_over_socket(engine, seat) : send_some(engine, seat);
        moved |= engine->links && receive_over_socket(engine, seat);
    }
    for (int seat = 0; seat < engine->seats; seat++) moved |= receive_some(engine, seat);
    return moved;
}

/* Whether a transfer up to that number waits for this seat to write or to read. */
bool holds_up(Engine *engine, int seat, uint64_t last_number) {
    if (seat == engine->own) return false;
    Ring *in = &engine->incoming[seat], *out = &engine->outgoing[seat];
    Message *receive = in->queue.first, *send = out->queue.first;
    if (receive && receive->round->transfer->number <= last_number &&
        !(receive->past_header ? readable(in, LINE) : has_header(engine, in))) {
        Round *round = receive->round;
        Message *progress = round->op == COPY ? receive : &round->receives[round->transfer->program->own];
        if (!receive->past_header || next_piece(progress)) return true;
    }
    if (!send || send->round->transfer->number > last_number) return false;
    return engine->links ? may_send(send) : writable(engine, out, MAX_HEADER) < MAX_HEADER;
}
