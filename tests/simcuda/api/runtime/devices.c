/* The runtime API for devices, and the way that the runtime chooses a context. */
#include "runtime.h"
#include <stdlib.h>

static __thread int last_set;

/* With no context current, NVIDIA does not say whether the runtime remembers its last device. */
static int current_device(void) {
    if (sim_current())
        return sim_current_device();
    return getenv("SIMCUDA_FORGET_DEVICE") ? 0 : last_set;
}

cudaError_t need_driver(void) {
    return remember(sim_init());
}

cudaError_t need_device(int device) {
    TRY(need_driver());
    return remember(sim_check_device(device));
}

/* The runtime uses whichever context is current. With none, it makes a primary one current. */
cudaError_t need_context(void) {
    TRY(need_driver());
    if (!sim_current())
        return remember(sim_set_current(sim_primary(current_device())));
    return remember(sim_check_current());
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 0;
    TRY(need_driver());
    *count = sim_device_count();
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    TRY(need_driver());
    *device = current_device();
    return cudaSuccess;
}

/* Since CUDA 12, this creates the primary context at once. */
cudaError_t cudaSetDevice(int device) {
    TRY(need_device(device));
    TRY(remember(sim_set_current(sim_primary(device))));
    last_set = device;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    TRY(need_device(device));
    *value = sim_attribute((CUdevice_attribute)attribute);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    TRY(need_device(device));
    *properties = (struct cudaDeviceProp){
        .name = GPU_NAME,
        .pciBusID = device,
        .totalGlobalMem = sim_capacity(),
        .major = sim_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
        .warpSize = sim_attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE),
        .multiProcessorCount = sim_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
        .maxThreadsPerBlock = sim_attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
        .maxThreadsPerMultiProcessor =
            sim_attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
        .sharedMemPerBlock = sim_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK),
        .maxThreadsDim = {sim_attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X),
                          sim_attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y),
                          sim_attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z)},
        .maxGridSize = {sim_attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X),
                        sim_attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y),
                        sim_attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z)},
        .unifiedAddressing = sim_attribute(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING),
    };
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    TRY(need_context());
    *least = SIM_LEAST_PRIORITY;
    *greatest = SIM_GREATEST_PRIORITY;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    TRY(need_context());
    return remember(sim_context_sync());
}

/* ---- Peer access ---- */

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    TRY(need_device(device));
    TRY(need_device(peer));
    *can = sim_can_access_peer(device, peer);
    return cudaSuccess;
}

/* The runtime manages peer access only between primary contexts. */
static cudaError_t need_primary_context(void) {
    TRY(need_context());
    if (sim_current() != sim_primary(sim_current_device()))
        return remember(cudaErrorIncompatibleDriverContext);
    return cudaSuccess;
}

/* For GPUs that cannot be peers, the runtime's manual gives another error than the driver's. */
cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
    TRY(need_device(peer));
    TRY(need_primary_context());
    if (flags)
        return remember(cudaErrorInvalidValue);
    if (!sim_can_access_peer(sim_current_device(), peer))
        return remember(cudaErrorInvalidDevice);
    TRY(remember(sim_primary_retain(peer)));
    return remember(sim_enable_peer(sim_primary(peer)));
}

cudaError_t cudaDeviceDisablePeerAccess(int peer) {
    TRY(need_device(peer));
    TRY(need_primary_context());
    return remember(sim_disable_peer(sim_primary(peer)));
}
