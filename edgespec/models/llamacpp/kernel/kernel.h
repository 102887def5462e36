// What the kernel's files share.
#pragma once

#include <ggml-backend.h>

#include "format.h"

#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef struct ggml_tensor tensor;

// backend.c

// One for each llama.cpp context.
struct workspace {
    int threads;
    void *scratch;
    size_t scratch_bytes;
    ggml_backend_buffer_t caches[2];  // Those that were given huge pages. Sliding windows have a cache of their own.
};

// Makes `scratch` at least this large. False when out of memory.
bool reserve(struct workspace *, size_t bytes);
// Calls `work` once on each thread, and waits for them all.
void in_parallel(const struct workspace *, void (*work)(const void *job, int thread, int threads), const void *job);
extern struct ggml_backend_device loading_device;

// weights.c

extern struct ggml_backend_buffer_type packed_buffer_type;
bool is_packed(const tensor *);
bool covers_lookup(const tensor *op);
void lookup(tensor *op);

// product.c

bool takes_floats(const tensor *op);
bool covers_product(const tensor *op);
bool product(struct workspace *, tensor *op);
// Computes the listed rows of the output, or with no list the first `count`, with one of a stack of weight matrices.
bool partial_product(struct workspace *, tensor *op, int64_t matrix, const int32_t *rows, int64_t count);

// experts.c

bool covers_router(const tensor *op);
void router(const struct workspace *, tensor *op);
bool covers_experts(const tensor *op);
bool experts(struct workspace *, tensor *op);

// attention.c

bool covers_attention(const tensor *op);
bool attention(struct workspace *, tensor *op);
