// The ggml backend: how llama.cpp finds the kernel, which ops the kernel accepts, and their dispatch.

#include <llama.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "ggml_private.h"
#include "kernel.h"

bool reserve_scratch(struct workspace *workspace, size_t bytes) {
    if (bytes > workspace->scratch_bytes) {
        free(workspace->scratch);
        workspace->scratch = aligned_alloc(CACHE_LINE, GGML_PAD(bytes, CACHE_LINE));
        workspace->scratch_bytes = workspace->scratch ? bytes : 0;
    }
    return workspace->scratch;
}

#define HUGE_PAGE ((uintptr_t)2 << 20)
#define COLLAPSE 25  // MADV_COLLAPSE, from Linux 6.1. Older kernels refuse it, and collapse pages in the background.

// Moves a KV cache to huge pages, the first time that it is used. One token's keys can fill a 4 kB page, and the TLB
// misses would take an eighth of attention's time.
static void use_huge_pages(struct workspace *workspace, ggml_backend_buffer_t cache) {
    ggml_backend_buffer_t *record = workspace->caches + (workspace->caches[0] && workspace->caches[0] != cache);
    if (!cache || *record) return;
    *record = cache;
    uintptr_t base = (uintptr_t)ggml_backend_buffer_get_base(cache), start = GGML_PAD(base, HUGE_PAGE);
    uintptr_t end = (base + cache->size) & -HUGE_PAGE;
    if (start < end && !madvise((void *)start, end - start, MADV_HUGEPAGE))
        madvise((void *)start, end - start, COLLAPSE);
}

// Returns false when out of memory.
static bool compute_op(struct workspace *workspace, tensor *op) {
    switch (op->op) {
    case GGML_OP_GET_ROWS:
        get_rows(op);
        return true;
    case GGML_OP_MUL_MAT:
        if (is_packed(op->src[0])) return matmul(workspace, op);
        if (supports_encoder_matmul(op)) return encoder_matmul(workspace, op);
        router_matmul(op);
        return true;
    case GGML_OP_MUL_MAT_ID: return expert_matmul(workspace, op);
    case GGML_OP_FLASH_ATTN_EXT:
        if (!op->src[3]) return encoder_attention(workspace, op);
        use_huge_pages(workspace, op->src[1]->buffer);
        return attention(workspace, op);
    default: return !supports_row_op(op) || row_op(workspace, op);  // The others are views.
    }
}

struct graph_run {
    struct workspace *workspace;
    struct ggml_cgraph *graph;
    bool ok;
};

static void compute_ops(void *argument) {
    struct graph_run *run = argument;
    for (int i = 0, count = ggml_graph_n_nodes(run->graph); run->ok && i < count; i++) {
        tensor *op = ggml_graph_node(run->graph, i);
        if (op->flags & GGML_TENSOR_FLAG_COMPUTE && !ggml_is_empty(op)) run->ok = compute_op(run->workspace, op);
    }
}

static enum ggml_status compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    struct graph_run run = {backend->context, graph, true};
    with_team(run.workspace->threads, compute_ops, &run);
    return run.ok ? GGML_STATUS_SUCCESS : GGML_STATUS_ALLOC_FAILED;
}

struct decode_call {
    __typeof__(llama_decode) *decode;
    struct llama_context *context;
    const struct llama_batch *batch;
    int32_t status;
};

static void call_decode(void *argument) {
    struct decode_call *call = argument;
    call->status = call->decode(call->context, *call->batch);
}

// Calls `decode`, which is llama_decode, with one team for the whole pass. For a small batch, llama.cpp gives a few ops
// of each layer to stock whatever the kernel offers. Inside a team, OpenMP runs those on the leader alone.
EXPORT int32_t edgespec_decode(__typeof__(llama_decode) *decode, struct llama_context *context,
                               const struct llama_batch *batch, int threads) {
    struct decode_call call = {decode, context, batch};
    with_team(threads, call_decode, &call);
    return call.status;
}

// Counts what runs on the kernel and what falls back to stock. `Coverage` in __init__.py describes the fields.
static _Thread_local struct coverage {
    int64_t kernel_bytes, stock_bytes, stock_matmuls, stock_attentions;
} coverage;

// llama.cpp offers each weight to the loading device once, so bytes are counted there. It then offers each op of a
// context several times.
static bool count_matmul(ggml_backend_dev_t device, const tensor *op, bool supported) {
    if (device == &loading_device)
        *(supported ? &coverage.kernel_bytes : &coverage.stock_bytes) += ggml_nbytes(op->src[0]);
    coverage.stock_matmuls += !supported;
    return supported;
}

static bool count_attention(bool supported) {
    coverage.stock_attentions += !supported;
    return supported;
}

// llama.cpp rotates the vectors of a quantised KV cache, and expresses that as a MUL_MAT. Stock runs it as a Hadamard
// transform of each row alone, which is already batch-invariant.
static bool is_rotation(const tensor *op) { return op->op_params[1] == GGML_HINT_SRC0_IS_HADAMARD; }

static struct ggml_backend_device encoder_device;

static bool supports_encoder_op(const tensor *op) {
    if (op->op == GGML_OP_FLASH_ATTN_EXT) return supports_encoder_attention(op);
    return op->op == GGML_OP_MUL_MAT ? supports_encoder_matmul(op) : supports_row_op(op);
}

static bool supports_op(ggml_backend_dev_t device, const tensor *op) {
    if (device == &encoder_device) return supports_encoder_op(op);
    switch (op->op) {
    case GGML_OP_MUL_MAT:
        if (is_rotation(op)) return false;
        if (!supports_router(op)) return count_matmul(device, op, supports_matmul(op));
        return count_matmul(device, op, true) && device != &loading_device;  // Supported, but not packed.
    case GGML_OP_MUL_MAT_ID: return count_matmul(device, op, supports_experts(op));
    case GGML_OP_FLASH_ATTN_EXT: return count_attention(supports_attention(op));
    case GGML_OP_GET_ROWS: return supports_get_rows(op);
    // ggml's scheduler needs some backend to claim packed weights, and views of them.
    case GGML_OP_NONE: return is_packed(op);
    case GGML_OP_VIEW:
    case GGML_OP_RESHAPE:
    case GGML_OP_PERMUTE:
    case GGML_OP_TRANSPOSE: return is_packed(op->view_src);
    default: return device != &loading_device && supports_row_op(op);  // Their weights are not packed.
    }
}

static bool supports_buffer_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    return type == &packed_buffer_type || ggml_backend_buft_is_host(type);
}

static struct ggml_backend_reg registration;
static struct ggml_backend_device running_device;

static const char *backend_name(ggml_backend_t backend) { return "edgespec"; }
static void set_threads(ggml_backend_t backend, int threads) {
    ((struct workspace *)backend->context)->threads = threads;
}

static void close_backend(ggml_backend_t backend) {
    struct workspace *workspace = backend->context;
    for (tensor *copy = workspace->copies, *next; copy; copy = next) {
        next = copy->extra;
        free_packed_copy(copy);
    }
    free(workspace->scratch);
    free(backend);
}

// `mtmd` sets the threads of no backend but stock.
static _Thread_local int encoder_threads;

static ggml_backend_t open_backend(ggml_backend_dev_t device, const char *parameters) {
    static ggml_guid guid = "edgespec kernel";
    struct {
        struct ggml_backend backend;
        struct workspace workspace;
    } *allocation = malloc(sizeof *allocation);
    if (!allocation) return NULL;
    bool is_encoder = device == &encoder_device;
    allocation->workspace = (struct workspace){.threads = is_encoder ? encoder_threads : 1};
    allocation->backend = (struct ggml_backend){.guid = &guid, .name = backend_name, .free = close_backend,
                                                .compute = compute, .device = is_encoder ? device : &running_device,
                                                .context = &allocation->workspace};
    return &allocation->backend;
}

static const char *device_name(ggml_backend_dev_t device) { return "edgespec"; }
static void memory(ggml_backend_dev_t device, size_t *free, size_t *total) { *free = *total = 0; }
static enum ggml_backend_dev_type type(ggml_backend_dev_t device) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; }

static void properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *to) {
    *to = (struct ggml_backend_dev_props){.name = "edgespec", .description = "edgespec", .type = type(device)};
}

// llama.cpp asks the registered device where to put weights, and asks a backend's device where to put activations. So
// the kernel has two devices. `loading_device` gets the weights packed. `running_device` keeps activations in the CPU
// backend's buffer, so they are never copied between the two backends.
static ggml_backend_buffer_type_t buffer_type(ggml_backend_dev_t device) {
    return device == &loading_device ? &packed_buffer_type : ggml_backend_cpu_buffer_type();
}

#define DEVICE                                                                                                   \
    {.name = device_name, .description = device_name, .memory = memory, .type = type, .properties = properties, \
     .open = open_backend, .buffer_type = buffer_type, .supports_op = supports_op,                               \
     .supports_buffer_type = supports_buffer_type, .registration = &registration}

struct ggml_backend_device loading_device = DEVICE;
static struct ggml_backend_device running_device = DEVICE;
static struct ggml_backend_device encoder_device = DEVICE;

static const char *registration_name(ggml_backend_reg_t self) { return "edgespec"; }
static size_t device_count(ggml_backend_reg_t self) { return 1; }
static ggml_backend_dev_t device(ggml_backend_reg_t self, size_t index) { return &loading_device; }

static void *function(ggml_backend_reg_t self, const char *name) {
    return strcmp(name, "ggml_backend_set_n_threads") ? NULL : (void *)set_threads;
}

static struct ggml_backend_reg registration = {BACKEND_API_VERSION, registration_name, device_count, device, function};

// Models and contexts created between these two calls use the kernel for as long as they live.
EXPORT void edgespec_attach(void) { ggml_backend_register(&registration); }
EXPORT void edgespec_detach(void) { ggml_backend_unload(&registration); }

EXPORT ggml_backend_dev_t edgespec_encoder_device(int threads) {
    encoder_threads = threads;
    return &encoder_device;
}

EXPORT void edgespec_coverage(struct coverage *to) { *to = coverage; }
