// Matrix products in float32, a tile of registers at a time. This is the common header of tiled_product.h,
// tiled_attention.h and table_rows.h.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>

#if defined(__AVX512F__)
constexpr int LANES = 16, VECTORS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, VECTORS = 2;
#elif defined(__aarch64__)
constexpr int LANES = 4, VECTORS = 4;
#else
constexpr int LANES = 4, VECTORS = 2;
#endif
// A tile has up to TALL rows and WIDE columns. A cache line holds LINE floats.
constexpr int64_t TALL = 6, WIDE = LANES * VECTORS, LINE = 16;

// The compiler's own vectors, since ATen's headers take seconds to compile.
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

// A matrix to read. `down` and `across` are the strides from row to row and from column to column.
struct Matrix {
    const float* at;
    int64_t down, across;
    Matrix from(int64_t row, int64_t column) const { return {at + row * down + column * across, down, across}; }
};

static int64_t rounded_up(int64_t count, int64_t step) { return (count + step - 1) / step * step; }

// Floats that begin on a cache line.
struct Scratch {
    std::unique_ptr<float[]> owner;
    float* at;
    explicit Scratch(int64_t count) : owner(new float[count + LINE]) {
        at = reinterpret_cast<float*>(rounded_up(reinterpret_cast<intptr_t>(owner.get()), 4 * LINE));
    }
};

// Runs work(part) for each part at once. Python's other threads go on meanwhile.
template <typename Work>
static void in_threads(int64_t parts, Work work) {
    bool failed = false;
    Py_BEGIN_ALLOW_THREADS
#pragma omp parallel for num_threads(parts) if (parts > 1) reduction(|| : failed)
    for (int64_t part = 0; part < parts; part++) {
        try {
            work(part);
        } catch (const std::bad_alloc&) {
            failed = true;
        }
    }
    Py_END_ALLOW_THREADS
    if (failed) PyErr_NoMemory();
}

// Copies up to WIDE columns of b into a panel, whose rows follow each other. Zeros fill it up.
static void pack(Matrix b, int64_t depth, int64_t columns, float* panel) {
    int64_t k = 0;
    if (columns >= WIDE && b.across == 1) {
        for (; k < depth; k++)
            for (int v = 0; v < VECTORS; v++) ((Floats*)panel)[k * VECTORS + v] = ((const Floats*)b.from(k, 0).at)[v];
    } else if (columns >= WIDE && b.down == 1) {
        for (int64_t n = 0; n < WIDE; n += 4) {
            for (k = 0; k + 4 <= depth; k += 4) {
                auto column = [&](int index) { return *(const Four*)(b.at + (n + index) * b.across + k); };
                auto low = [](Four x, Four y) { return Four{x[0], y[0], x[1], y[1]}; };
                auto high = [](Four x, Four y) { return Four{x[2], y[2], x[3], y[3]}; };
                Four p = low(column(0), column(2)), q = low(column(1), column(3));
                Four r = high(column(0), column(2)), s = high(column(1), column(3));
                Four* to = (Four*)(panel + k * WIDE + n);
                to[0] = low(p, q), to[WIDE / 4] = high(p, q), to[WIDE / 2] = low(r, s), to[3 * WIDE / 4] = high(r, s);
            }
        }
    }
    for (; k < depth; k++)
        for (int64_t n = 0; n < WIDE; n++) panel[k * WIDE + n] = n < columns ? *b.from(k, n).at : 0;
}

// A matrix with contiguous rows, to write to or, with `adds`, to add to.
struct Target {
    float* at;
    int64_t down;
    bool adds;
    Target from(int64_t row, int64_t column) const { return {at + row * down + column, down, adds}; }
};

// Cache lines for a tile to prefetch, one for every LINE steps in depth. Fetching all at once would stall it.
struct Fetch {
    const float* at;
    int64_t step;
};

template <int ROWS>
static void whole_tile(Matrix a, const float* panel, int64_t depth, Target out, Fetch fetch) {
    Floats sums[ROWS][VECTORS] = {};
    const float* rows[ROWS];
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; r++) {
        rows[r] = a.at + r * a.down;
        for (int64_t n = 0; n < WIDE; n += LINE) __builtin_prefetch(out.at + r * out.down + n, 1);
    }
    const Floats* b = (const Floats*)panel;
    int64_t offset = 0;
    auto step = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 8
        for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
            for (int v = 0; v < VECTORS; v++) sums[r][v] += rows[r][offset] * b[v];
        b += VECTORS, offset += a.across;
    };
    for (; depth >= LINE; depth -= LINE, fetch.at += fetch.step) {
        __builtin_prefetch(fetch.at, 0, 2);
#pragma GCC unroll 4
        for (int k = 0; k < LINE; k++) step();
    }
    for (; depth; depth--) step();
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; v++) {
            Floats* to = (Floats*)(out.at + r * out.down) + v;
            *to = out.adds ? *to + sums[r][v] : sums[r][v];
        }
}

// Up to TALL rows of a, times a panel. Only the first `columns` of the result are written.
static inline void tile(Matrix a, int64_t rows, const float* panel, int64_t depth, Target out, int64_t columns,
                        Fetch fetch) {
    static constexpr decltype(&whole_tile<1>) by_rows[TALL] = {whole_tile<1>, whole_tile<2>, whole_tile<3>,
                                                               whole_tile<4>, whole_tile<5>, whole_tile<6>};
    if (columns >= WIDE) return by_rows[rows - 1](a, panel, depth, out, fetch);
    float edge[TALL][WIDE];
    by_rows[rows - 1](a, panel, depth, {edge[0], WIDE, false}, fetch);
    for (int64_t r = 0; r < rows; r++)
        for (int64_t n = 0; n < columns; n++) *out.from(r, n).at = edge[r][n] + (out.adds ? *out.from(r, n).at : 0);
}

// Divides rows into tiles of nearly equal height, since a tile of few rows would wait for its own sums.
struct Tiles {
    int64_t count, height, taller;
    explicit Tiles(int64_t rows) : count((rows + TALL - 1) / TALL), height(rows / count), taller(rows % count) {}
    int64_t first(int64_t index) const { return index * height + std::min(index, taller); }
    int64_t rows(int64_t index) const { return height + (index < taller); }
};
