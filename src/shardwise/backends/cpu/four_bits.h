// Unpacks weights of 4 bits to float32. `pairs` has the two values of each byte, and each block has one scale.
#include <torch/csrc/inductor/cpp_prefix.h>

using Four = float __attribute__((vector_size(16), aligned(4)));
using TwoPairs = double __attribute__((vector_size(16)));

// A pair of floats is moved as one double.
extern "C" void kernel(const uint8_t* packed, const float* scales, const double* pairs, float* out, int64_t blocks,
                       int64_t block, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int64_t at = 0; at < blocks; at++) {
        const uint8_t* bytes = packed + at * block / 2;
        Four* values = reinterpret_cast<Four*>(out + at * block);
        const float scale = scales[at];
#pragma GCC unroll 8
        for (int64_t i = 0; i < block / 4; i++)
            values[i] = (Four)TwoPairs{pairs[bytes[2 * i]], pairs[bytes[2 * i + 1]]} * scale;
    }
}
