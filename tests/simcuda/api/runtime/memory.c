/* The runtime API for allocations, copies and fills. */
#include "runtime.h"

/* ---- Allocations ---- */

cudaError_t cudaMalloc(void **pointer, size_t size) {
    TRY(need_context());
    return remember(sim_alloc(pointer, size, SIM_DEVICE));
}

cudaError_t cudaMallocManaged(void **pointer, size_t size, unsigned flags) {
    TRY(need_context());
    return remember(sim_alloc(pointer, size, SIM_MANAGED));
}

cudaError_t cudaMallocHost(void **pointer, size_t size) {
    TRY(need_context());
    return remember(sim_alloc(pointer, size, SIM_PINNED));
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    return cudaMallocHost(pointer, size);
}

cudaError_t cudaMallocAsync(void **pointer, size_t size, cudaStream_t stream) {
    TRY(need_context());
    return remember(sim_alloc_async(pointer, size, sim_stream_device(stream)));
}

cudaError_t cudaFree(void *pointer) {
    TRY(need_context());
    return remember(sim_free(pointer));
}

cudaError_t cudaFreeHost(void *pointer) {
    return cudaFree(pointer);
}

cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream) {
    TRY(need_context());
    return remember(sim_free_async(pointer, stream));
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    TRY(need_context());
    *total = sim_capacity();
    *available = *total - sim_used(sim_current_device());
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes,
                                     const void *pointer) {
    TRY(need_driver());
    Allocation found = sim_allocation_at(pointer);
    *attributes = (struct cudaPointerAttributes){
        .type = (enum cudaMemoryType)found.kind,
        .device = found.device,
        .devicePointer = found.kind == SIM_PAGEABLE ? NULL : (void *)pointer,
        .hostPointer = found.kind == SIM_DEVICE ? NULL : (void *)pointer,
    };
    return cudaSuccess;
}

/* ---- Pools. As in the driver, a device has one, which keeps nothing back. ---- */

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int device) {
    TRY(need_device(device));
    return remember(cuDeviceGetDefaultMemPool(pool, device));
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute,
                                    void *value) {
    return remember(cuMemPoolGetAttribute(pool, (CUmemPool_attribute)attribute, value));
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute,
                                    void *value) {
    return cudaSuccess;
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const struct cudaMemAccessDesc *access,
                                 size_t count) {
    return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t kept) {
    return cudaSuccess;
}

/* ---- Copies and fills ---- */

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
    TRY(need_context());
    return remember(sim_copy(target, source, size));
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    TRY(need_context());
    return remember(sim_copy_async(target, source, size, stream));
}

cudaError_t cudaMemcpyPeerAsync(void *target, int target_device, const void *source,
                                int source_device, size_t size, cudaStream_t stream) {
    TRY(need_context());
    return remember(sim_copy_peer(target, source, size, stream));
}

cudaError_t cudaMemcpyPeer(void *target, int target_device, const void *source, int source_device,
                           size_t size) {
    return cudaMemcpyPeerAsync(target, target_device, source, source_device, size, NULL);
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream) {
    TRY(need_context());
    return remember(sim_fill(target, value, sizeof(char), size, stream));
}

cudaError_t cudaMemset(void *target, int value, size_t size) {
    return cudaMemsetAsync(target, value, size, cudaStreamLegacy);
}
