// Runs one of the kernel's ops without llama.cpp, so that it can be cross-compiled for another CPU.
//
// Standard input holds the op's tensors, output first. Each is its type, shape, strides and byte count, then its bytes.
// Standard output gets the result. After a matmul it also gets the weights, unpacked again.

#include <stdio.h>
#include <stdlib.h>

#include "kernel.h"

static tensor *read_tensor(void) {
    int64_t header[10];
    if (fread(header, sizeof header, 1, stdin) != 1) return NULL;
    tensor *x = calloc(1, sizeof *x);
    x->type = header[0];
    memcpy(x->ne, header + 1, sizeof x->ne);
    memcpy(x->nb, header + 5, sizeof x->nb);
    x->data = malloc(header[9]);
    return fread(x->data, header[9], 1, stdin) == 1 ? x : NULL;
}

// This stands in for ggml's, which the program is not linked with. Every tensor here is contiguous.
size_t ggml_nbytes(const tensor *x) { return x->nb[3] * x->ne[3]; }

static void write_tensor(const tensor *x) { fwrite(x->data, ggml_nbytes(x), 1, stdout); }

static bool run_matmul(struct workspace *workspace, tensor *op) {
    tensor *weights = op->src[0], file = *weights;
    int64_t blocks = file.nb[1] / file.nb[0], count = file.ne[1] * file.ne[2] * blocks;
    weights->data = calloc(1, layout_of(format_of(file.type), &file).bytes);
    for (int64_t i = 0; i < count; i++) pack(weights, i / blocks, i % blocks, (char *)file.data + i * file.nb[0]);
    bool has_expert_ids = op->src[2];
    if (!(has_expert_ids ? expert_matmul(workspace, op) : matmul(workspace, op))) return false;
    memset(file.data, 0x55, count * file.nb[0]);
    for (int64_t i = 0; i < count; i++) unpack(weights, i / blocks, i % blocks, (char *)file.data + i * file.nb[0]);
    write_tensor(op);
    write_tensor(&file);
    return true;
}

static void run_op(void *argument) {
    tensor *op = argument;
    struct workspace workspace = {0};
    bool is_matmul = !op->src[3];
    if (!(is_matmul ? run_matmul(&workspace, op) : attention(&workspace, op))) exit(1);
    if (!is_matmul) write_tensor(op);
}

// Arguments: THREADS for a matmul, or THREADS SCALE SOFTCAP for attention.
int main(int count, char **arguments) {
    tensor *op = read_tensor();
    for (int i = 0; (op->src[i] = read_tensor()); i++) continue;
    if (count > 2) memcpy(op->op_params, (float[]){atof(arguments[2]), 0, atof(arguments[3])}, 3 * sizeof(float));
    with_team(atoi(arguments[1]), run_op, op);
}
