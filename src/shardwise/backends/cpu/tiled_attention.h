// Attention and its gradients, a block of queries at a time. Keys and values are packed once for each head, scores stay
// in the cache, and causal attention leaves out the keys that a block cannot see.
#include <cmath>

constexpr int64_t QUERIES = 24;
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));

// exp(x), for arguments that are not far above zero. The polynomial is Cephes's.
static inline Floats exponential(Floats x) {
    Floats shifted = x * 1.44269504f + 12582912.f, power = shifted - 12582912.f;  // Rounds to a whole number.
    Floats rest = x - power * 0.693359375f + power * 2.12194440e-4f, sum = {};
#pragma GCC unroll 8
    for (float term : {1.9875691500e-4f, 1.3981999507e-3f, 8.3334519073e-3f, 4.1665795894e-2f, 1.6666665459e-1f, 0.5f,
                       1.f, 1.f})
        sum = sum * rest + term;
    Floats result = sum * (Floats)(((Integers)shifted + 127) << 23);
    return x < -87.f ? Floats{} : result;
}

// A tensor of shape [batch, heads, positions, width].
struct Heads {
    float* at;
    const int64_t* strides;
    float* first(int64_t sample, int64_t head) const { return at + sample * strides[0] + head * strides[1]; }
    Matrix of(int64_t sample, int64_t head) const { return {first(sample, head), strides[2], strides[3]}; }
    Target target(int64_t sample, int64_t head, bool adds) const { return {first(sample, head), strides[2], adds}; }
};

// The right-hand matrix of a product, packed as panels of WIDE columns.
struct Panels {
    Scratch memory;
    int64_t depth, columns;
    Panels(int64_t depth, int64_t columns)
        : memory(depth * rounded_up(columns, WIDE)), depth(depth), columns(columns) {}
    void fill(Matrix b, int64_t rows) {
        for (int64_t n = 0; n < columns; n += WIDE) pack(b.from(0, n), rows, columns - n, memory.at + n * depth);
    }
    // Multiplies a by the first `deep` rows and `width` columns of this matrix.
    void multiply(Matrix a, int64_t rows, int64_t deep, int64_t width, Target out) const {
        Tiles tiles(rows);
        for (int64_t n = 0; n < width; n += WIDE)
            for (int64_t t = 0; t < tiles.count; t++)
                tile(a.from(tiles.first(t), 0), tiles.rows(t), memory.at + n * depth, deep, out.from(tiles.first(t), n),
                     width - n, {memory.at, 0});
    }
};

static Matrix transposed(Matrix x) { return {x.at, x.across, x.down}; }

struct Attention {
    int64_t batch, heads, key_heads, queries, keys, width;
    bool is_causal;
    float scale;
    Heads query, key, value, mask, out;
    float* log_sums;

    // How many keys the queries before `end` can see.
    int64_t seen(int64_t end) const { return is_causal ? std::min(end, keys) : keys; }
    // The stride between rows of scores. Rows that are a power of two apart would share cache sets.
    int64_t pitch() const { return rounded_up(keys, WIDE) + LINE; }

    // Computes the scaled and masked scores of `rows` queries from `top`. Each row is padded with -inf to whole panels.
    void score(const Panels& packed, int64_t sample, int64_t head, int64_t top, int64_t rows, float* scores) const {
        int64_t padded = rounded_up(seen(top + rows), WIDE);
        packed.multiply(query.of(sample, head).from(top, 0), rows, width, padded, {scores, pitch(), false});
        for (int64_t r = 0; r < rows; r++) {
            float* row = scores + r * pitch();
            int64_t count = seen(top + r + 1), n = 0;
            for (int64_t at = 0; at < count; at += LANES) *(Floats*)(row + at) *= scale;
            if (mask.at) {
                Matrix added = mask.of(sample, head).from(top + r, 0);
                for (; added.across == 1 && n + LANES <= count; n += LANES)
                    *(Floats*)(row + n) += *(Floats*)(added.at + n);
                for (; n < count; n++) row[n] += added.at[n * added.across];
            }
            std::fill(row + count, row + padded, -INFINITY);
        }
    }

    // Calls block(sample, head, top, rows) for the queries of these heads of keys, after begin(sample, key's head).
    template <typename Begin, typename Block>
    void for_blocks(int64_t first, int64_t end, Begin begin, Block block) const {
        for (int64_t index = first, group = heads / key_heads; index < end; index++) {
            int64_t sample = index / key_heads, shared = index % key_heads;
            begin(sample, shared);
            for (int64_t head = shared * group; head < (shared + 1) * group; head++)
                for (int64_t top = 0; top < queries; top += QUERIES)
                    block(sample, head, top, std::min(QUERIES, queries - top));
        }
    }

    void forward(int64_t first, int64_t end) const {
        Panels keys_across(width, keys), values(keys, width);
        Scratch scores(QUERIES * pitch());
        auto begin = [&](int64_t sample, int64_t shared) {
            keys_across.fill(transposed(key.of(sample, shared)), width), values.fill(value.of(sample, shared), keys);
        };
        for_blocks(first, end, begin, [&](int64_t sample, int64_t head, int64_t top, int64_t rows) {
            score(keys_across, sample, head, top, rows, scores.at);
            int64_t count = seen(top + rows), vectors = (count + LANES - 1) / LANES;
            for (int64_t r = 0; r < rows; r++) {
                Floats *row = (Floats*)(scores.at + r * pitch()), mosts = row[0], sums = {};
                for (int64_t v = 1; v < vectors; v++) mosts = row[v] > mosts ? row[v] : mosts;
                float most = -INFINITY, sum = 0;
                for (int lane = 0; lane < LANES; lane++) most = std::max(most, float(mosts[lane]));
                most = most == -INFINITY ? 0 : most;  // As in ATen, a query that sees no key gives zeros.
                for (int64_t v = 0; v < vectors; v++) sums += row[v] = exponential(row[v] - most);
                for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
                sum = sum == 0 ? 1 : sum;
                for (int64_t v = 0; v < vectors; v++) row[v] *= 1 / sum;
                log_sums[(sample * heads + head) * queries + top + r] = most + std::log(sum);
            }
            values.multiply({scores.at, pitch(), 1}, rows, count, width, out.target(sample, head, false).from(top, 0));
        });
    }

    void backward(int64_t first, int64_t end, Heads d_out, Heads d_query, Heads d_key, Heads d_value) const {
        Panels keys_across(width, keys), values_across(width, keys), keys_down(keys, width), block(QUERIES, width);
        Scratch weights(QUERIES * pitch()), slopes(QUERIES * pitch()), totals(2 * keys * width);
        Target key_total{totals.at, width, true}, value_total = key_total.from(keys, 0);
        auto begin = [&](int64_t sample, int64_t shared) {
            keys_across.fill(transposed(key.of(sample, shared)), width), keys_down.fill(key.of(sample, shared), keys);
            values_across.fill(transposed(value.of(sample, shared)), width);
            std::fill_n(totals.at, 2 * keys * width, 0.f);
        };
        for_blocks(first, end, begin, [&](int64_t sample, int64_t head, int64_t top, int64_t rows) {
            int64_t count = seen(top + rows), group = heads / key_heads, shared = head / group;
            Matrix given = d_out.of(sample, head).from(top, 0), result = out.of(sample, head).from(top, 0);
            score(keys_across, sample, head, top, rows, weights.at);
            values_across.multiply(given, rows, width, rounded_up(count, WIDE), {slopes.at, pitch(), false});
            for (int64_t r = 0; r < rows; r++) {
                float mean = dot(given.from(r, 0), result.from(r, 0));
                float log_sum = log_sums[(sample * heads + head) * queries + top + r];
                Floats *weight = (Floats*)(weights.at + r * pitch()), *slope = (Floats*)(slopes.at + r * pitch());
                for (int64_t v = 0; v * LANES < count; v++) {
                    weight[v] = exponential(weight[v] - log_sum);
                    slope[v] = weight[v] * (slope[v] - mean) * scale;
                }
            }
            Target to = d_query.target(sample, head, false).from(top, 0);
            keys_down.multiply({slopes.at, pitch(), 1}, rows, count, width, to);
            block.fill(given, rows);
            block.multiply({weights.at, 1, pitch()}, count, rows, width, value_total);
            block.fill(query.of(sample, head).from(top, 0), rows);
            block.multiply({slopes.at, 1, pitch()}, count, rows, width, key_total);
            for (int64_t k = 0; k < keys && top + rows == queries && (head + 1) % group == 0; k++) {
                std::copy_n(key_total.from(k, 0).at, width, d_key.target(sample, shared, false).from(k, 0).at);
                std::copy_n(value_total.from(k, 0).at, width, d_value.target(sample, shared, false).from(k, 0).at);
            }
        });
    }

    float dot(Matrix x, Matrix y) const {
        Floats sums = {};
        float sum = 0;
        int64_t n = 0;
        for (; x.across == 1 && y.across == 1 && n + LANES <= width; n += LANES)
            sums += *(const Floats*)(x.at + n) * *(const Floats*)(y.at + n);
        for (; n < width; n++) sum += x.at[n * x.across] * y.at[n * y.across];
        for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
        return sum;
    }
};

// `numbers` has six sizes and then four strides for each of the nine tensors before log_sums. What is written has
// contiguous rows. The tensors that the call does not use may be anything.
extern "C" void kernel(float* query, float* key, float* value, float* mask, float* out, float* d_out, float* d_query,
                       float* d_key, float* d_value, float* log_sums, const int64_t* numbers, int64_t has_mask,
                       int64_t is_causal, int64_t is_backward, double scale, int64_t threads) {
    auto heads = [&](float* at, int place) { return Heads{at, numbers + 6 + 4 * place}; };
    Attention call{numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], numbers[5], bool(is_causal),
                   float(scale), heads(query, 0), heads(key, 1), heads(value, 2), heads(has_mask ? mask : nullptr, 3),
                   heads(out, 4), log_sums};
    int64_t count = call.batch * call.key_heads, parts = std::min(count, threads);
    in_threads(parts, [&](int64_t part) {
        int64_t first = count * part / parts, end = count * (part + 1) / parts;
        if (!is_backward) return call.forward(first, end);
        call.backward(first, end, heads(d_out, 5), heads(d_query, 6), heads(d_key, 7), heads(d_value, 8));
    });
}
