/* The driver API for allocating memory, and for asking about it. */
#include "driver.h"
#include <stdint.h>

/* The handle of a pool or of physical memory only names its device. It is never 0. */
static uintptr_t handle_of(int device) {
    return device + 1;
}

static int device_of(uintptr_t handle) {
    return handle - 1;
}

/* ---- Plain allocations ---- */

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size) {
    TRY(sim_check_current());
    return sim_alloc((void **)pointer, size, SIM_DEVICE);
}

CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t size, unsigned flags) {
    TRY(sim_check_current());
    return sim_alloc((void **)pointer, size, SIM_MANAGED);
}

CUresult cuMemAllocHost(void **pointer, size_t size) {
    TRY(sim_check_current());
    return sim_alloc(pointer, size, SIM_PINNED);
}

CUresult cuMemHostAlloc(void **pointer, size_t size, unsigned flags) {
    return cuMemAllocHost(pointer, size);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *on_device, void *on_host, unsigned flags) {
    TRY(sim_check_current());
    *on_device = (CUdeviceptr)on_host;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr pointer) {
    TRY(sim_check_started());
    return sim_free((void *)pointer);
}

CUresult cuMemFreeHost(void *pointer) {
    TRY(sim_check_started());
    return sim_free(pointer);
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    TRY(sim_check_current());
    *total = sim_capacity();
    *available = *total - sim_used(sim_current_device());
    return CUDA_SUCCESS;
}

/* ---- Stream-ordered allocation. A device has one pool, which keeps nothing back. ---- */

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) {
    TRY(sim_check_device(device));
    *pool = (CUmemoryPool)handle_of(device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) {
    return cuDeviceGetMemPool(pool, device);
}

/* Every attribute is 0. The first few are switches, and the rest are numbers of bytes. */
CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    if (attribute < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
        *(int *)value = 0;
    else
        *(cuuint64_t *)value = 0;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t size, CUstream stream) {
    TRY(check_stream(stream));
    return sim_alloc_async((void **)pointer, size, sim_stream_device(stream));
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *pointer, size_t size, CUmemoryPool pool,
                                 CUstream stream) {
    TRY(check_stream(stream));
    return sim_alloc_async((void **)pointer, size, device_of((uintptr_t)pool));
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
    TRY(check_stream(stream));
    return sim_free_async((void *)pointer, stream);
}

/* ---- Virtual memory, which is the only way that XLA allocates. ---- */

enum { GRANULARITY = 2 << 20 };

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    *granularity = GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    TRY(sim_check_started());
    return sim_reserve((void **)pointer, size, alignment > GRANULARITY ? alignment : GRANULARITY);
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t size) {
    return CUDA_SUCCESS;
}

/* The memory counts as used only while it is mapped. */
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    if (properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
        return CUDA_ERROR_NOT_SUPPORTED;
    int device = properties->location.id;
    TRY(sim_check_device(device));
    *handle = handle_of(device);
    return sim_used(device) + size > sim_capacity() ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr pointer, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    return sim_map((void *)pointer, size, device_of(handle));
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t size) {
    return sim_free((void *)pointer);
}

CUresult cuMemSetAccess(CUdeviceptr pointer, size_t size, const CUmemAccessDesc *access,
                        size_t count) {
    return CUDA_SUCCESS;
}

/* ---- Questions about a pointer ---- */

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr pointer) {
    TRY(sim_check_current());
    Allocation found = sim_allocation_at((void *)pointer);
    if (found.kind == SIM_PAGEABLE)
        return CUDA_ERROR_INVALID_VALUE;
    if (start)
        *start = (CUdeviceptr)found.start;
    if (size)
        *size = found.size;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    TRY(sim_check_started());
    Allocation found = sim_allocation_at((void *)pointer);
    if (found.kind == SIM_PAGEABLE)
        return CUDA_ERROR_INVALID_VALUE;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        *(CUcontext *)value = found.context;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(int *)value = found.kind == SIM_PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        *(CUdeviceptr *)value = pointer;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        *(int *)value = found.kind == SIM_MANAGED;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *(int *)value = found.device;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *(void **)value = found.start;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *(size_t *)value = found.size;
        return CUDA_SUCCESS;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

/* Unlike the function above, this one succeeds for a pointer that CUDA does not know. */
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr pointer) {
    TRY(sim_check_started());
    for (unsigned i = 0; i < count; i++)
        cuPointerGetAttribute(values[i], attributes[i], pointer);
    return CUDA_SUCCESS;
}
