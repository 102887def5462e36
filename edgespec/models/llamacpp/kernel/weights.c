// The ggml buffer type that holds packed weights, in place of llama.cpp's own copy. format.h gives the layout.

#include <stdlib.h>
#include <sys/mman.h>

#include "ggml_private.h"
#include "kernel.h"

#define MAX_FILE_BLOCK 256  // Bytes.

INLINE int64_t blocks_in_column(const tensor *weights) { return weights->nb[1] / weights->nb[0]; }

static void set(ggml_backend_buffer_t buffer, tensor *weights, const void *data, size_t offset, size_t size) {
    GGML_ASSERT(is_packed(weights) && offset == 0 && size == ggml_nbytes(weights));
    const char *from = data;
    for (int64_t column = 0, blocks = blocks_in_column(weights); column < ggml_nrows(weights); column++)
        for (int64_t block = 0; block < blocks; block++, from += weights->nb[0]) pack(weights, column, block, from);
}

// Unpacks weights. llama.cpp calls this when a stock op needs a packed tensor, or a view of one.
static void get(ggml_backend_buffer_t buffer, const tensor *view, void *data, size_t offset, size_t size) {
    const tensor *weights = view->view_src ? view->view_src : view;
    size_t start = view->view_offs + offset, stride = weights->nb[0], blocks = blocks_in_column(weights);
    for (size_t done = 0, count; done < size; done += count) {
        size_t index = (start + done) / stride, skip = (start + done) % stride;
        char block[MAX_FILE_BLOCK];
        unpack(weights, index / blocks, index % blocks, block);
        count = MIN(stride - skip, size - done);
        memcpy((char *)data + done, block + skip, count);
    }
}

static void release(ggml_backend_buffer_t buffer) { munmap(buffer->context, buffer->size); }
static void *base(ggml_backend_buffer_t buffer) { return buffer->context; }
static void clear(ggml_backend_buffer_t buffer, uint8_t value) { memset(buffer->context, value, buffer->size); }

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    madvise(memory, size, MADV_HUGEPAGE);
    struct buffer_functions functions = {.free = release, .base = base, .set = set, .get = get, .clear = clear};
    return ggml_backend_buffer_init(type, functions, memory, size);
}

static const char *name(ggml_backend_buffer_type_t type) { return "edgespec"; }
static size_t alignment(ggml_backend_buffer_type_t type) { return CACHE_LINE; }

// A stack of experts is packed as one wide matrix, so each expert must fill a whole number of panels.
bool can_pack(const tensor *weights) {
    return format_of(weights->type).bits && !weights->view_src && weights->ne[3] == 1 &&
           (weights->ne[2] == 1 || weights->ne[1] % PANEL == 0);
}

static size_t packed_bytes(ggml_backend_buffer_type_t type, const tensor *weights) {
    return can_pack(weights) ? layout_of(format_of(weights->type), weights).bytes : ggml_nbytes(weights);
}

struct ggml_backend_buffer_type packed_buffer_type = {.name = name, .allocate = allocate, .alignment = alignment,
                                                      .tensor_bytes = packed_bytes, .device = &loading_device};

// llama.cpp offers each weight in an empty buffer as it loads a model, so this also decides which weights get packed.
bool is_packed(const tensor *weights) {
    return weights->buffer && weights->buffer->type == &packed_buffer_type && can_pack(weights);
}

tensor *new_packed_copy(const tensor *weights) {
    tensor *copy = malloc(sizeof *copy);
    if (!copy) return NULL;
    *copy = *weights;
    copy->buffer = allocate(&packed_buffer_type, packed_bytes(&packed_buffer_type, weights));
    if (!copy->buffer) {
        free(copy);
        return NULL;
    }
    copy->data = base(copy->buffer);
    set(copy->buffer, copy, weights->data, 0, ggml_nbytes(weights));
    return copy;
}

void free_packed_copy(tensor *copy) {
    ggml_backend_buffer_free(copy->buffer);
    free(copy);
}

// Running GET_ROWS on packed weights lets a tied embedding and output head share one copy.
bool supports_get_rows(const tensor *op) {
    return is_packed(op->src[0]) && op->type == GGML_TYPE_F32 && ggml_is_vector(op->src[1]) &&
           ggml_is_contiguous(op->src[1]);
}

void get_rows(tensor *op) {
    const tensor *weights = op->src[0];
    const int32_t *tokens = op->src[1]->data;
    ggml_to_float_t dequantize = ggml_get_type_traits(weights->type)->to_float;
    int inputs = block_size(format_of(weights->type));
    for (int64_t row = 0; row < op->ne[1]; row++) {
        GGML_ASSERT(tokens[row] >= 0 && tokens[row] < weights->ne[1]);
        for (int64_t block = 0; block < blocks_in_column(weights); block++) {
            _Alignas(CACHE_LINE) char values[MAX_FILE_BLOCK];
            unpack(weights, tokens[row], block, values);
            dequantize(values, (float *)((char *)op->data + row * op->nb[1]) + block * inputs, inputs);
        }
    }
}
