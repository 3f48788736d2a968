// Summing rows of a table into bags, and adding bags to their rows. A row at random is a wait for memory, so those of
// later ids are fetched meanwhile.

constexpr int64_t IDS_AHEAD = 12;

struct Table {
    float* at;
    int64_t width;
    const int32_t* ids;
    int64_t count;

    // The row of the id at `place`.
    float* row(int64_t place) const {
        if (place + IDS_AHEAD < count)
            for (int64_t n = 0; n < width; n += LINE) __builtin_prefetch(at + ids[place + IDS_AHEAD] * width + n);
        return at + ids[place] * width;
    }

    void add(const float* from, float* to) const {
        int64_t n = 0;
        for (; n + LANES <= width; n += LANES) *(Floats*)(to + n) += *(const Floats*)(from + n);
        for (; n < width; n++) to[n] += from[n];
    }
};

// `vectors` has a row for each bag, `down` apart. With `adds` each, times `scale`, is added to its ids' rows, in their
// order. Otherwise it becomes their sum. Without `has_lengths`, each id is a bag.
extern "C" void kernel(float* weight, const int32_t* ids, const int32_t* lengths, float* vectors, int64_t width,
                       int64_t count, int64_t bags, int64_t down, int64_t has_lengths, int64_t adds, double scale,
                       int64_t threads) {
    Table table{weight, width, ids, count};
    in_threads(threads, [&](int64_t part) {
        Scratch scaled(width);
        for (int64_t bag = 0, end = 0; bag < bags; bag++) {
            int64_t place = end;
            end += has_lengths ? lengths[bag] : 1;
            float* vector = vectors + bag * down;
            if (adds) {  // The threads divide the rows.
                for (int64_t n = 0; n < width; n += LINE) __builtin_prefetch(vector + 4 * down + n);
                int64_t n = 0;
                for (; n + LANES <= width; n += LANES) *(Floats*)(scaled.at + n) = *(Floats*)(vector + n) * float(scale);
                for (; n < width; n++) scaled.at[n] = vector[n] * float(scale);
                for (; place < end; place++)
                    if (float* row = table.row(place); threads == 1 || ids[place] % threads == part) table.add(scaled.at, row);
            } else if (bag * threads / bags == part) {
                for (int64_t n = 0; n < width; n += LINE) __builtin_prefetch(vector + 4 * down + n, 1);
                std::fill_n(vector, width, 0.f);
                for (; place < end; place++) table.add(table.row(place), vector);
            }
        }
    });
}
