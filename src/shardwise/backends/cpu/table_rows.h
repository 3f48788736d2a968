// An embedding bag's lookup, which sums rows of a table into bags, and its update, which adds each bag to its rows.
// Reading a row at random means waiting for memory, so the rows of later ids are prefetched. It needs tiles.h.

constexpr int64_t IDS_AHEAD = 16, BAGS_AHEAD = 4;

struct Lookup {
    float* weight;
    const int32_t *ids, *lengths;  // With no lengths, each id is a bag.
    float* vectors;                // A row for each bag, `down` apart.
    int64_t count, bags, down, threads;

    // With `adds`, each vector times `scale` is added to its ids' rows, in their order. Otherwise it becomes their sum.
    // `Width` is a number, or a constant for which the loops are unrolled.
    template <typename Width>
    void run(Width width, bool adds, float scale, int64_t part) const {
        auto fetch = [&](const float* row) {
            for (int64_t n = 0; n < width; n += LINE) __builtin_prefetch(row + n);
        };
        auto row = [&](int64_t place) {
            if (place + IDS_AHEAD < count) fetch(weight + ids[place + IDS_AHEAD] * int64_t(width));
            return weight + ids[place] * int64_t(width);
        };
        int64_t whole = width / LANES * LANES;
        auto add = [&](const float* from, float* to) {
            for (int64_t n = 0; n < whole; n += LANES) *(Floats*)(to + n) += *(const Floats*)(from + n);
            for (int64_t n = whole; n < width; n++) to[n] += from[n];
        };
        Scratch scaled(width);
        for (int64_t bag = 0, end = 0; bag < bags; bag++) {
            int64_t place = end;
            end += lengths ? lengths[bag] : 1;
            if (!adds && threads > 1 && bag * threads / bags != part) continue;
            float* vector = vectors + bag * down;
            fetch(vector + BAGS_AHEAD * down);
            if (!adds) {
                std::fill_n(vector, int64_t(width), 0.f);
                for (; place < end; place++) add(row(place), vector);
                continue;
            }
            for (int64_t n = 0; n < whole; n += LANES) *(Floats*)(scaled.at + n) = *(Floats*)(vector + n) * scale;
            for (int64_t n = whole; n < width; n++) scaled.at[n] = vector[n] * scale;
            asm volatile("" ::: "memory");  // Fused with the additions, the products would not be rounded.
            for (; place < end; place++)
                if (float* to = row(place); threads == 1 || ids[place] % threads == part) add(scaled.at, to);
        }
    }
};

// The threads divide the bags, or with `adds` the rows.
extern "C" void kernel(float* weight, const int32_t* ids, const int32_t* lengths, float* vectors, int64_t width,
                       int64_t count, int64_t bags, int64_t down, int64_t has_lengths, int64_t adds, double scale,
                       int64_t threads) {
    Lookup lookup{weight, ids, has_lengths ? lengths : nullptr, vectors, count, bags, down, threads};
    in_threads(threads, [&](int64_t part) {
        if (width == 32) lookup.run(std::integral_constant<int64_t, 32>(), adds, scale, part);
        else if (width == 64) lookup.run(std::integral_constant<int64_t, 64>(), adds, scale, part);
        else if (width == 128) lookup.run(std::integral_constant<int64_t, 128>(), adds, scale, part);
        else lookup.run(width, adds, scale, part);
    });
}
