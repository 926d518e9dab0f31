/* The driver API for contexts. */
#include "driver.h"

/* ---- Primary contexts ---- */

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    TRY(sim_check_device(device));
    *flags = CU_CTX_SCHED_AUTO;
    *active = sim_primary_is_active(device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags) {
    return sim_check_device(device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    TRY(sim_primary_retain(device));
    *context = sim_primary(device);
    return CUDA_SUCCESS;
}

/* A primary context stays active for the life of the process. */
CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    return sim_check_device(device);
}

/* ---- Other contexts. Their flags and parameters are ignored. ---- */

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    return sim_context_create(context, device);
}

CUresult cuCtxCreate_v3(CUcontext *context, CUexecAffinityParam *affinities, int affinity_count,
                        unsigned flags, CUdevice device) {
    return sim_context_create(context, device);
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned flags,
                        CUdevice device) {
    return sim_context_create(context, device);
}

CUresult cuCtxDestroy(CUcontext context) {
    TRY(sim_check_started());
    return sim_context_destroy(context);
}

/* ---- The current context ---- */

CUresult cuCtxGetCurrent(CUcontext *context) {
    TRY(sim_check_started());
    *context = sim_current();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    TRY(sim_check_started());
    return sim_set_current(context);
}

CUresult cuCtxPushCurrent(CUcontext context) {
    TRY(sim_check_started());
    return sim_push_current(context);
}

CUresult cuCtxPopCurrent(CUcontext *popped) {
    TRY(sim_check_started());
    return sim_pop_current(popped);
}

CUresult cuCtxGetDevice(CUdevice *device) {
    TRY(sim_check_current());
    *device = sim_current_device();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context) {
    if (!context)
        return cuCtxGetDevice(device);
    *device = sim_context_device(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    TRY(sim_check_current());
    if (least)
        *least = SIM_LEAST_PRIORITY;
    if (greatest)
        *greatest = SIM_GREATEST_PRIORITY;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    TRY(sim_check_current());
    return sim_context_sync();
}

CUresult cuCtxSynchronize_v2(CUcontext context) {
    if (!context)
        return cuCtxSynchronize();
    TRY(cuCtxPushCurrent(context));
    CUresult status = cuCtxSynchronize();
    cuCtxPopCurrent(NULL);
    return status;
}

/* ---- Peer access ---- */

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    TRY(sim_check_current());
    return flags ? CUDA_ERROR_INVALID_VALUE : sim_enable_peer(peer);
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
    TRY(sim_check_current());
    return sim_disable_peer(peer);
}
