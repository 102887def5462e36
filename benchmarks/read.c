// Only reads memory: the least that a step can cost. One core reads several streams faster than one.

#include <stdint.h>

typedef uint64_t line __attribute__((vector_size(64), aligned(8)));

uint64_t read_all(const line *data, int64_t bytes, int streams, int ahead, int threads) {
    int64_t length = bytes / sizeof(line) / streams / threads;
    uint64_t result = 0;
#pragma omp parallel for num_threads(threads) reduction(^ : result)
    for (int thread = 0; thread < threads; thread++) {
        const line *own = data + thread * streams * length;
        uint64_t sum = 0;
        for (int64_t i = 0; i < length; i++)
            for (int stream = 0; stream < streams; stream++) {
                __builtin_prefetch(own + stream * length + i + ahead);
                sum ^= own[stream * length + i][0];
            }
        result ^= sum;
    }
    return result;
}
