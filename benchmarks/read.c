// Reads a buffer and does nothing else, which is the least that a forward pass over those bytes can cost.
// A core reads faster when it interleaves several streams, so each thread splits its share into `streams` parts.

#include <stdint.h>

typedef uint64_t line __attribute__((vector_size(64), aligned(8)));

uint64_t read_all(const line *data, int64_t bytes, int streams, int prefetch_lines, int threads) {
    int64_t length = bytes / sizeof(line) / streams / threads;
    uint64_t result = 0;
#pragma omp parallel for num_threads(threads) reduction(^ : result)
    for (int thread = 0; thread < threads; thread++) {
        const line *own = data + thread * streams * length;
        uint64_t sum = 0;
        for (int64_t i = 0; i < length; i++)
            for (int stream = 0; stream < streams; stream++) {
                __builtin_prefetch(own + stream * length + i + prefetch_lines);
                sum ^= own[stream * length + i][0];
            }
        result ^= sum;
    }
    return result;
}
