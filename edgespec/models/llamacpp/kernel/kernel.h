// Declarations that the kernel's files share. __init__.py opens with the theory of operation.
//
// Each op has a `supports_` function, which says whether the kernel can run it, and a function that runs it. Those that
// return a bool return false when out of memory.
#pragma once

#include <ggml-backend.h>

#include "format.h"

#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef struct ggml_tensor tensor;

// backend.c

// The state of one backend instance. Each llama.cpp context has its own.
struct workspace {
    int threads;
    void *scratch;
    size_t scratch_bytes;
    ggml_backend_buffer_t caches[2];  // KV buffers already on huge pages. Sliding-window layers have a second one.
    tensor *copies;  // The packed copies of a vision encoder's weights. Each links to the next by `extra`.
};

// Grows `scratch` to at least `bytes`.
bool reserve_scratch(struct workspace *, size_t bytes);
extern struct ggml_backend_device loading_device;

// team.c

// Does the items from `first` to before `end`. `thread` is below `team_size()`, and serves to pick scratch memory.
typedef void work_function(const void *job, int64_t first, int64_t end, int thread);
// Calls `lead` on this thread, with a team of `threads` for `in_parallel`. A thread that leads a team already keeps it.
void with_team(int threads, void (*lead)(void *), void *argument);
int team_size(void);
// Has the team do `items` items, about `grain` at a time, and returns when all are done.
void in_parallel(work_function *, const void *job, int64_t items, int64_t grain);

// weights.c

extern struct ggml_backend_buffer_type packed_buffer_type;
bool is_packed(const tensor *);
bool can_pack(const tensor *);
// Returns a packed copy of weights that lie in ordinary memory, or null when out of memory.
tensor *new_packed_copy(const tensor *);
void free_packed_copy(tensor *);
bool supports_get_rows(const tensor *op);
void get_rows(tensor *op);

// matmul.c

bool has_f32_activations(const tensor *op);
bool supports_matmul(const tensor *op);
bool matmul(struct workspace *, tensor *op);
// Computes the output rows listed in `rows`, or the first `count` if that is null. `matrix` selects one matrix from a
// stack of experts.
bool matmul_rows(struct workspace *, tensor *op, int64_t matrix, const int32_t *rows, int64_t count);

// encoder.c

bool supports_encoder_attention(const tensor *op);
bool encoder_attention(struct workspace *, tensor *op);
bool supports_encoder_matmul(const tensor *op);
bool encoder_matmul(struct workspace *, tensor *op);

// experts.c

bool supports_router(const tensor *op);
void router_matmul(tensor *op);
bool supports_experts(const tensor *op);
bool expert_matmul(struct workspace *, tensor *op);

// attention.c

bool supports_attention(const tensor *op);
bool attention(struct workspace *, tensor *op);

// row_ops.c

bool supports_row_op(const tensor *op);
bool row_op(struct workspace *, tensor *op);
