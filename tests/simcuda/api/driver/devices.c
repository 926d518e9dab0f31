/* The driver API for devices. */
#include "driver.h"
#include <stdio.h>

/* NVML spells a UUID with the GPU's index as its first group, which ends at this byte. */
enum { UUID_INDEX_BYTE = 3 };

CUresult cuDeviceGetCount(int *count) {
    TRY(sim_check_started());
    *count = sim_device_count();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    TRY(sim_check_device(ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    TRY(sim_check_device(device));
    snprintf(name, size, GPU_NAME);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    TRY(sim_check_device(device));
    *uuid = (CUuuid){.bytes = {[UUID_INDEX_BYTE] = device}};
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device) {
    TRY(sim_check_device(device));
    snprintf(id, size, "0000:%02x:00.0", device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    TRY(sim_check_device(device));
    *value = attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? device : sim_attribute(attribute);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *size, CUdevice device) {
    TRY(sim_check_device(device));
    *size = sim_capacity();
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    TRY(sim_check_device(device));
    TRY(sim_check_device(peer));
    *can = sim_can_access_peer(device, peer);
    return CUDA_SUCCESS;
}
