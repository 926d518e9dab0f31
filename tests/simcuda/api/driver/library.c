/* The driver itself: starting it, its errors, and finding its functions. */
#include "driver.h"
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

enum { MAX_TEXT = 128, NEWEST_SUFFIX = 4 };

CUresult cuInit(unsigned flags) {
    return sim_init();
}

CUresult cuDriverGetVersion(int *version) {
    *version = sim_setting("SIMCUDA_DRIVER_VERSION", SIM_CUDA_VERSION);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = "CUDA_ERROR_SIMULATED";
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **description) {
    static __thread char text[MAX_TEXT];
    snprintf(text, sizeof text, "simulated driver error %d", error);
    *description = text;
    return CUDA_SUCCESS;
}

CUresult cuLogsRegisterCallback(CUlogsCallback callback, void *data, CUlogsCallbackHandle *handle) {
    if (handle)
        *handle = NULL;
    return CUDA_SUCCESS;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle handle) {
    return CUDA_SUCCESS;
}

/* These tables are private. NVRTC does without them, but a statically linked runtime cannot. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) {
    *table = NULL;
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* These older forms of functions are still in use. cudaTypedefs.h has their versions. */
static const struct {
    const char *name;
    int before; /* A caller that asks for an earlier version of CUDA than this gets the symbol. */
    const char *symbol;
} older_forms[] = {
    {"cuCtxCreate", 11040, "cuCtxCreate_v2"},
    {"cuCtxCreate", 12050, "cuCtxCreate_v3"},
    {"cuCtxGetDevice", 13000, "cuCtxGetDevice"},
    {"cuCtxSynchronize", 13000, "cuCtxSynchronize"},
    {"cuLaunchHostFunc", 13020, "cuLaunchHostFunc"},
    {"cuStreamGetCtx", 12050, "cuStreamGetCtx"},
};

static void *find_function(const char *name, int version) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    for (size_t i = 0; i < sizeof older_forms / sizeof *older_forms; i++) {
        if (strcmp(name, older_forms[i].name) == 0 && version < older_forms[i].before)
            return dlsym(self, older_forms[i].symbol);
    }
    for (int suffix = NEWEST_SUFFIX; suffix > 1; suffix--) {
        char symbol[MAX_TEXT];
        snprintf(symbol, sizeof symbol, "%s_v%d", name, suffix);
        void *function = dlsym(self, symbol);
        if (function)
            return function;
    }
    return dlsym(self, name);
}

static CUresult not_simulated(void) {
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* Every name is found, because torch wants its whole table though it calls little of it. */
CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *result) {
    void *found = find_function(name, version);
    *function = found ? found : not_simulated;
    if (result)
        *result = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}

#undef cuGetProcAddress
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    return cuGetProcAddress_v2(name, function, version, flags, NULL);
}
