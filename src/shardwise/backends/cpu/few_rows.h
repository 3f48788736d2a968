// out = a @ b in float32, where a has few rows. Each weight is read once, in the order of memory, and several distant
// runs at a time, which a core does faster than one. BLAS would first copy the weights into blocks.
// Transposed weights may be int8. They become floats only in registers.
#include <torch/csrc/inductor/cpp_prefix.h>

using Vec = at::vec::Vectorized<float>;
constexpr int64_t WIDTH = Vec::size();

inline Vec load(const float* at) { return Vec::loadu(at); }

inline Vec load(const int8_t* at) {
#if defined(CPU_CAPABILITY_AVX512)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at))));
#elif defined(CPU_CAPABILITY_AVX2)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(at))));
#else
    float wide[WIDTH];
    std::copy_n(at, WIDTH, wide);
    return Vec::loadu(wide);
#endif
}

// The first `count` elements, and then zeros.
template <typename T>
inline Vec load_first(const T* at, int64_t count) {
    float wide[WIDTH] = {};
    std::copy_n(at, count, wide);
    return Vec::loadu(wide);
}

// The dot products of ROWS rows of a with RUNS rows of w that are `apart` rows from each other. Meanwhile it prefetches
// from `ahead`, which advances by `pace` elements for each vector that is read.
template <int ROWS, int RUNS, typename T>
inline void dots(const float* a, const T* w, float* out, int64_t depth, int64_t columns, int64_t apart,
                 const T* ahead, int64_t pace) {
    Vec sums[ROWS][RUNS], weights[RUNS];
    for (auto& row : sums) for (auto& sum : row) sum = Vec(0);
    auto add = [&](int64_t k, auto load) {
#pragma GCC unroll 4
        for (int j = 0; j < RUNS; j++) weights[j] = load(w + j * apart * depth + k);
#pragma GCC unroll 4
        for (int r = 0; r < ROWS; r++) {
            Vec x = load(a + r * depth + k);
#pragma GCC unroll 4
            for (int j = 0; j < RUNS; j++) sums[r][j] = at::vec::fmadd(x, weights[j], sums[r][j]);
        }
    };
    auto whole = [](auto* at) { return load(at); };
    constexpr int64_t STEPS = sizeof(T) == 1 ? 64 / WIDTH : 1;  // For each prefetch.
    int64_t k = 0;
    for (; k + STEPS * WIDTH <= depth; ahead += STEPS * pace) {
        for (int j = 0; j < RUNS; j++) __builtin_prefetch(ahead + j * apart * depth);
#pragma GCC unroll 8
        for (int64_t step = 0; step < STEPS; step++, k += WIDTH) add(k, whole);
    }
    for (; k + WIDTH <= depth; k += WIDTH) add(k, whole);
    if (k < depth) add(k, [&](auto* at) { return load_first(at, depth - k); });
#pragma GCC unroll 4
    for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
        for (int j = 0; j < RUNS; j++)
            out[r * columns + j * apart] = at::vec::vec_reduce_all<float>(std::plus<Vec>(), sums[r][j]);
}

// The same for all rows of a, four at a time. Each pass prefetches its share of the next rows of w.
template <int RUNS, typename T>
inline void all_dots(const float* a, const T* w, float* out, int64_t rows, int64_t depth, int64_t columns,
                     int64_t apart) {
    static constexpr std::array by_rows = {dots<1, RUNS, T>, dots<2, RUNS, T>, dots<3, RUNS, T>, dots<4, RUNS, T>};
    int64_t passes = (rows + 3) / 4, pace = (WIDTH + passes - 1) / passes;
    for (int64_t pass = 0; pass < passes; pass++)
        by_rows[std::min<int64_t>(rows - 4 * pass, 4) - 1](a + 4 * pass * depth, w, out + 4 * pass * columns, depth,
                                                           columns, apart, w + depth + pass * depth / passes, pace);
}

// Computes the columns of out from `begin` to `end`, where w is b transposed.
template <int RUNS, typename T>
inline void by_transposed(const float* a, const T* w, float* out, int64_t rows, int64_t depth, int64_t columns,
                          int64_t begin, int64_t end) {
    int64_t apart = (end - begin) / RUNS;
    for (int64_t n = begin; n < begin + apart; n++)
        all_dots<RUNS>(a, w + n * depth, out + n, rows, depth, columns, apart);
    for (int64_t n = begin + RUNS * apart; n < end; n++)
        all_dots<1>(a, w + n * depth, out + n, rows, depth, columns, 0);
}

// Adds to out's columns from `n` to `end` RUNS rows of b, `apart` rows from each other, each times its column of a.
template <int RUNS>
inline void add_rows(const float* a, const float* b, float* out, int64_t rows, int64_t depth, int64_t columns,
                     int64_t apart, int64_t n, int64_t end) {
    for (; n + 2 * WIDTH <= end; n += 2 * WIDTH) {
        Vec left[RUNS], right[RUNS];
#pragma GCC unroll 4
        for (int j = 0; j < RUNS; j++) {
            const float* at = b + j * apart * columns + n;
            left[j] = Vec::loadu(at), right[j] = Vec::loadu(at + WIDTH);
            __builtin_prefetch(at + 256);
        }
        for (int64_t r = 0; r < rows; r++) {
            float* at = out + r * columns + n;
            Vec first = Vec::loadu(at), second = Vec::loadu(at + WIDTH);
#pragma GCC unroll 4
            for (int j = 0; j < RUNS; j++) {
                Vec x(a[r * depth + j * apart]);
                first = at::vec::fmadd(x, left[j], first), second = at::vec::fmadd(x, right[j], second);
            }
            first.store(at), second.store(at + WIDTH);
        }
    }
    for (; n < end; n++)
        for (int64_t r = 0; r < rows; r++)
            for (int j = 0; j < RUNS; j++) out[r * columns + n] += a[r * depth + j * apart] * b[j * apart * columns + n];
}

// a and out are contiguous. So is b, or its transpose if `is_transposed`. The threads divide the columns.
extern "C" void kernel(const float* a, const float* b, float* out, int64_t rows, int64_t depth, int64_t columns,
                       int64_t is_transposed, int64_t is_int8, int64_t threads) {
    if (rows == 0) return;  // all_dots divides by its number of passes over the rows.
    auto work = [&](int64_t begin, int64_t end) {
        auto* bytes = reinterpret_cast<const int8_t*>(b);
        if (is_int8 && rows == 1) return by_transposed<4>(a, bytes, out, rows, depth, columns, begin, end);
        if (is_int8) return by_transposed<3>(a, bytes, out, rows, depth, columns, begin, end);
        if (is_transposed) return by_transposed<3>(a, b, out, rows, depth, columns, begin, end);
        for (int64_t r = 0; r < rows; r++) std::fill(out + r * columns + begin, out + r * columns + end, 0.f);
        for (int64_t k = 0; k < depth / 4; k++)
            add_rows<4>(a + k, b + k * columns, out, rows, depth, columns, depth / 4, begin, end);
        for (int64_t k = depth / 4 * 4; k < depth; k++)
            add_rows<1>(a + k, b + k * columns, out, rows, depth, columns, 0, begin, end);
    };
    if (threads == 1) return work(0, columns);
#pragma omp parallel for num_threads(threads)
    for (int64_t part = 0; part < threads; part++) work(columns * part / threads, columns * (part + 1) / threads);
}
