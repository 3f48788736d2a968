// out = a @ b in float32. A panel of b (WIDE columns of it) stays in the L1 cache, and a block of a in L2. Unlike BLAS,
// it packs each panel just before its use while it prefetches the next, and reads a in place where it can.

// The widest panels outgrow L1, and so need room in L2.
constexpr int64_t DEEP = WIDE > 16 ? 256 : 384;
constexpr int64_t BLOCK_ROWS = WIDE > 16 ? 48 : 144, BLOCK_COLUMNS = WIDE > 16 ? 512 : 1024;

// The distance between packed tiles of a. Without the extra line, they would all compete for the same cache sets.
static int64_t tile_pitch(int64_t depth) { return depth * TALL + LINE; }

// Copies a block of a so that each tile's rows are side by side, for each step in depth.
static void pack_rows(Matrix a, int64_t rows, int64_t depth, float* packed) {
    Tiles tiles(rows);
    for (int64_t k = 0; k < depth; k++) {
        for (int64_t r = 0; r < rows; r += LINE) __builtin_prefetch(a.from(r, k + 4).at);
        for (int64_t t = 0; t < tiles.count; t++) {
            Matrix from = a.from(tiles.first(t), k);
            float* to = packed + t * tile_pitch(depth) + k * TALL;
            if (a.down == 1 && tiles.first(t) + TALL <= rows) memcpy(to, from.at, 4 * TALL);
            else for (int64_t r = 0; r < tiles.rows(t); r++) to[r] = from.at[r * a.down];
        }
    }
}

// A block that is needed soon. Each tile is handed a run of its cache lines to prefetch.
class Ahead {
    const float* at;
    int64_t step, lines, length, run, line = 0, done = 0;

  public:
    Ahead(Matrix block, int64_t rows, int64_t columns, int64_t depth)
        : at(block.at), step(block.across == 1 ? block.down : block.across),
          lines(block.across == 1 ? columns : rows), length(block.across == 1 ? rows : columns), run(depth / LINE) {}
    bool is_open() const { return done < length; }
    Fetch next() {
        Fetch fetch{at + done * step + line, step};
        if ((line += LINE) >= lines) line = 0, done += run;
        return fetch;
    }
};

static void multiply(Matrix a, Matrix b, float* out, int64_t stride, int64_t rows, int64_t depth, int64_t columns) {
    static thread_local Scratch packed_rows(BLOCK_ROWS / TALL * tile_pitch(DEEP)), panels(DEEP * BLOCK_COLUMNS);
    int64_t blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS, slices = (depth + DEEP - 1) / DEEP;
    for (int64_t left = 0; left < columns; left += BLOCK_COLUMNS) {
        int64_t width = std::min(BLOCK_COLUMNS, columns - left);
        for (int64_t slice = 0; slice < slices; slice++) {
            int64_t k = depth * slice / slices, deep = depth * (slice + 1) / slices - k;
            for (int64_t block = 0; block < blocks; block++) {
                int64_t top = rows * block / blocks, height = rows * (block + 1) / blocks - top;
                Tiles tiles(height);
                if (a.across != 1) pack_rows(a.from(top, k), height, deep, packed_rows.at);
                Ahead next_rows(block + 1 < blocks ? a.from(top + height, k) : a.from(0, k + deep), height, deep, deep);
                for (int64_t n = 0; n < width; n += WIDE) {
                    float* panel = panels.at + (blocks > 1 ? n * deep : 0);
                    if (!block) pack(b.from(k, left + n), deep, width - n, panel);
                    Matrix coming = n + WIDE < width ? b.from(k, left + n + WIDE) : b.from(k + deep, left);
                    Ahead next_panel(block ? Matrix{panel + deep * WIDE, WIDE, 1} : coming, deep, WIDE, deep);
                    for (int64_t t = 0; t < tiles.count; t++) {
                        int64_t row = top + tiles.first(t);
                        Matrix packed{packed_rows.at + t * tile_pitch(deep), 1, TALL};
                        Matrix own = a.across == 1 ? a.from(row, k) : packed;
                        Fetch fetch = next_panel.is_open() ? next_panel.next()
                                      : next_rows.is_open() ? next_rows.next() : Fetch{panel, 0};
                        Target to{out + row * stride + left + n, stride, slice > 0};
                        tile(own, tiles.rows(t), panel, deep, to, width - n, fetch);
                    }
                }
            }
        }
    }
}

// No size is zero, and out is contiguous. The threads divide its longer side.
extern "C" void kernel(const float* a, const float* b, float* out, int64_t rows, int64_t depth, int64_t columns,
                       int64_t a_down, int64_t a_across, int64_t b_down, int64_t b_across, int64_t threads) {
    int64_t length = std::max(rows, columns), share = rounded_up((length + threads - 1) / threads, WIDE);
    in_threads((length + share - 1) / share, [&](int64_t part) {
        Matrix left{a, a_down, a_across}, right{b, b_down, b_across};
        int64_t first = part * share, count = std::min(share, length - first);
        if (rows > columns) multiply(left.from(first, 0), right, out + first * columns, columns, count, depth, columns);
        else multiply(left, right.from(0, first), out + first, columns, rows, depth, count);
    });
}
