/* The driver API for loading and launching kernels, whose code is never read.
 *
 * A module or a function belongs to the context that loaded it, and its handle is that context's.
 * Libraries and their kernels belong to no context. Every kernel's handle is the address below.
 */
#include <stdlib.h>

#include "driver.h"

static char any_context;

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    TRY(sim_check_current());
    *module = (CUmodule)sim_current();
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned option_count,
                            CUjit_option *options, void **values) {
    return cuModuleLoadData(module, image);
}

CUresult cuModuleLoadFatBinary(CUmodule *module, const void *image) {
    return cuModuleLoadData(module, image);
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
    return cuModuleLoadData(module, NULL);
}

/* A variable's size is in the code, so each gets more room than a small constant needs. */
CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *size, CUmodule module, const char *name) {
    size_t room = 4096;
    if (size)
        *size = room;
    return cuMemAlloc(address, room);
}

CUresult cuModuleUnload(CUmodule module) {
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)module;
    return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit_options,
                           void **jit_values, unsigned jit_count, CUlibraryOption *options,
                           void **values, unsigned option_count) {
    TRY(sim_check_started());
    *library = malloc(1); /* Numba keeps its libraries by their handles. */
    return CUDA_SUCCESS;
}

CUresult cuLibraryUnload(CUlibrary library) {
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    *kernel = (CUkernel)&any_context;
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetModule(CUmodule *module, CUlibrary library) {
    return cuModuleLoadData(module, NULL);
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
    TRY(sim_check_current());
    *function = (CUfunction)sim_current();
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        *value = sim_attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
    else
        *value = 0;
    return CUDA_SUCCESS;
}

CUresult cuKernelGetAttribute(int *value, CUfunction_attribute attribute, CUkernel kernel,
                              CUdevice device) {
    return cuFuncGetAttribute(value, attribute, (CUfunction)kernel);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) {
    return CUDA_SUCCESS;
}

static CUresult launch(CUfunction function, CUstream stream) {
    TRY(sim_check_current());
    if (function != (CUfunction)&any_context && function != (CUfunction)sim_current())
        return CUDA_ERROR_INVALID_HANDLE;
    return sim_launch(stream);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra) {
    return launch(function, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **extra) {
    return launch(function, config->hStream);
}
