/* The driver API for copies and fills. Addresses are unified, so a copy's direction is implied. */
#include "driver.h"

CUresult cuMemcpy(CUdeviceptr target, CUdeviceptr source, size_t size) {
    TRY(sim_check_current());
    return sim_copy((void *)target, (void *)source, size);
}

CUresult cuMemcpyDtoD(CUdeviceptr target, CUdeviceptr source, size_t size) {
    return cuMemcpy(target, source, size);
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void *source, size_t size) {
    return cuMemcpy(target, (CUdeviceptr)source, size);
}

CUresult cuMemcpyDtoH(void *target, CUdeviceptr source, size_t size) {
    return cuMemcpy((CUdeviceptr)target, source, size);
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    TRY(check_stream(stream));
    return sim_copy_async((void *)target, (void *)source, size, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    return cuMemcpyAsync(target, source, size, stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream stream) {
    return cuMemcpyAsync(target, (CUdeviceptr)source, size, stream);
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream stream) {
    return cuMemcpyAsync((CUdeviceptr)target, source, size, stream);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr target, CUcontext target_context, CUdeviceptr source,
                           CUcontext source_context, size_t size, CUstream stream) {
    TRY(check_stream(stream));
    return sim_copy_peer((void *)target, (void *)source, size, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t count, CUstream stream) {
    TRY(check_stream(stream));
    return sim_fill((void *)target, value, sizeof value, count, stream);
}

CUresult cuMemsetD16Async(CUdeviceptr target, unsigned short value, size_t count, CUstream stream) {
    TRY(check_stream(stream));
    return sim_fill((void *)target, value, sizeof value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr target, unsigned value, size_t count, CUstream stream) {
    TRY(check_stream(stream));
    return sim_fill((void *)target, value, sizeof value, count, stream);
}

CUresult cuMemsetD8(CUdeviceptr target, unsigned char value, size_t count) {
    return cuMemsetD8Async(target, value, count, CU_STREAM_LEGACY);
}

CUresult cuMemsetD16(CUdeviceptr target, unsigned short value, size_t count) {
    return cuMemsetD16Async(target, value, count, CU_STREAM_LEGACY);
}

CUresult cuMemsetD32(CUdeviceptr target, unsigned value, size_t count) {
    return cuMemsetD32Async(target, value, count, CU_STREAM_LEGACY);
}
