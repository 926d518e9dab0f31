/* Copies and fills, after "API synchronization behavior" in NVIDIA's manual. */
#include "internal.h"
#include <stdlib.h>
#include <string.h>

static char *snapshot(const void *source, size_t size) {
    return memcpy(malloc(size ? size : 1), source, size);
}

static int copy(void *target, const void *source, size_t size, Stream *stream, bool synchronous) {
    Allocation from = sim_allocation_at(source);
    Allocation to = sim_allocation_at(target);
    Operation operation = {
        .kind = OP_COPY,
        .copy = {.target = target, .source = source, .size = size},
    };
    if (stream->capture)
        return enqueue(stream, operation);

    /* Pageable memory is read before the call returns. */
    if (from.kind == SIM_PAGEABLE) {
        operation.copy.source = snapshot(source, size);
        operation.copy.owns_source = true;
    }
    TRY(enqueue(stream, operation));

    /* Even a synchronous call does not wait for a copy that stays in device memory. */
    bool involves_host = from.kind != SIM_DEVICE || to.kind != SIM_DEVICE;
    bool host_waits = to.kind == SIM_PAGEABLE || (synchronous && involves_host);
    return host_waits ? finish(stream) : CUDA_SUCCESS;
}

int sim_copy(void *target, const void *source, size_t size) {
    LOCKED;
    return copy(target, source, size, resolve(CU_STREAM_LEGACY), true);
}

int sim_copy_async(void *target, const void *source, size_t size, CUstream handle) {
    LOCKED;
    return copy(target, source, size, resolve(handle), false);
}

/* The peer form of a copy cannot be captured, even when both ends are on one GPU. */
int sim_copy_peer(void *target, const void *source, size_t size, CUstream handle) {
    LOCKED;
    Stream *stream = resolve(handle);
    TRY(check_stream_usable(stream));
    if (stream->capture)
        return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return copy(target, source, size, stream, false);
}

/* Writes `count` elements of `width` bytes each. */
int sim_fill(void *target, unsigned value, size_t width, size_t count, CUstream handle) {
    LOCKED;
    Operation operation = {
        .kind = OP_FILL,
        .fill = {.target = target, .value = value, .width = width, .count = count},
    };
    return enqueue(resolve(handle), operation);
}
