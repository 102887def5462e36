// The layout of ggml's private backend structs, version 3, which llama-cpp-python does not install.
// `unused` stands for optional functions that the kernel leaves null.
#pragma once

#include <ggml-backend.h>

#define BACKEND_API_VERSION 3

struct ggml_backend_buffer_type {
    const char *(*name)(ggml_backend_buffer_type_t);
    ggml_backend_buffer_t (*allocate)(ggml_backend_buffer_type_t, size_t);
    void *unused_a;
    size_t (*alignment)(ggml_backend_buffer_type_t);
    void *unused_b;
    size_t (*tensor_bytes)(ggml_backend_buffer_type_t, const struct ggml_tensor *);
    void *unused_c[2];
    ggml_backend_dev_t device;
    void *context;
};

struct buffer_functions {
    void (*free)(ggml_backend_buffer_t);
    void *(*base)(ggml_backend_buffer_t);
    void *unused_a[2];
    void (*set)(ggml_backend_buffer_t, struct ggml_tensor *, const void *, size_t offset, size_t size);
    void (*get)(ggml_backend_buffer_t, const struct ggml_tensor *, void *, size_t offset, size_t size);
    void *unused_b[3];
    void (*clear)(ggml_backend_buffer_t, uint8_t);
    void *unused_c[4];
};

struct ggml_backend_buffer {
    struct buffer_functions functions;
    ggml_backend_buffer_type_t type;
    void *context;
    size_t size;
    enum ggml_backend_buffer_usage usage;
};

ggml_backend_buffer_t ggml_backend_buffer_init(ggml_backend_buffer_type_t, struct buffer_functions, void *, size_t);

struct ggml_backend {
    ggml_guid_t guid;
    const char *(*name)(ggml_backend_t);
    void (*free)(ggml_backend_t);
    void *unused_a[10];
    enum ggml_status (*compute)(ggml_backend_t, struct ggml_cgraph *);
    void *unused_b[3];
    ggml_backend_dev_t device;
    void *context;
};

struct ggml_backend_device {
    const char *(*name)(ggml_backend_dev_t);
    const char *(*description)(ggml_backend_dev_t);
    void (*memory)(ggml_backend_dev_t, size_t *free, size_t *total);
    enum ggml_backend_dev_type (*type)(ggml_backend_dev_t);
    void (*properties)(ggml_backend_dev_t, struct ggml_backend_dev_props *);
    ggml_backend_t (*open)(ggml_backend_dev_t, const char *);
    ggml_backend_buffer_type_t (*buffer_type)(ggml_backend_dev_t);
    void *unused_a[2];
    bool (*supports_op)(ggml_backend_dev_t, const struct ggml_tensor *);
    bool (*supports_buffer_type)(ggml_backend_dev_t, ggml_backend_buffer_type_t);
    void *unused_b[4];
    ggml_backend_reg_t registration;
    void *context;
};

struct ggml_backend_reg {
    int api_version;
    const char *(*name)(ggml_backend_reg_t);
    size_t (*device_count)(ggml_backend_reg_t);
    ggml_backend_dev_t (*device)(ggml_backend_reg_t, size_t);
    void *(*function)(ggml_backend_reg_t, const char *);
    void *context;
};

// The argument of stock's function for one op. The call computes part `ith` of `nth`, and `wdata` is scratch memory.
struct ggml_compute_params {
    int ith, nth;
    size_t wsize;
    void *wdata;
    void *unused_a;
    bool unused_b;
};
