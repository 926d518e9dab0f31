/* Starting the driver, and the GPUs that it finds. */
#include "internal.h"
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UUID_PREFIX "GPU-"
enum {
    DEFAULT_DEVICES = 4,
    UUID_INDEX_DIGITS = 8, /* A simulated GPU's UUID starts with its index. */
};

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pid_t started_in; /* This is the process that started the driver, or 0 before then. */
static int visible_at_start;

int lock_machine(void) {
    return pthread_mutex_lock(&mutex);
}

void unlock_machine(int *held) {
    pthread_mutex_unlock(&mutex);
}

void undefined_behaviour(const char *what) {
    fprintf(stderr, "simcuda: %s, which CUDA leaves undefined\n", what);
    abort();
}

/* Settings are read at each use, because tests change them inside a forked process. */
long sim_setting(const char *variable, long fallback) {
    const char *value = getenv(variable);
    return value && *value ? atol(value) : fallback;
}

int sim_installed_count(void) {
    return sim_setting("SIMCUDA_DEVICES", DEFAULT_DEVICES);
}

/* Returns the GPU that an entry of CUDA_VISIBLE_DEVICES names, or CU_DEVICE_INVALID. */
static int parse_entry(const char *entry) {
    bool is_uuid = strncmp(entry, UUID_PREFIX, strlen(UUID_PREFIX)) == 0;
    const char *digits = is_uuid ? entry + strlen(UUID_PREFIX) : entry;
    char *end;
    long index = strtol(digits, &end, 10);
    if (end == digits || (is_uuid && end - digits != UUID_INDEX_DIGITS))
        return CU_DEVICE_INVALID;
    return index >= 0 && index < sim_installed_count() ? index : CU_DEVICE_INVALID;
}

/* The list ends at its first invalid entry, and a repeated entry hides every GPU. */
static int count_visible(void) {
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    if (!entry)
        return sim_installed_count();
    int count = 0;
    unsigned listed = 0;
    while (entry) {
        int device = parse_entry(entry);
        if (device == CU_DEVICE_INVALID)
            break;
        if (listed & (1u << device))
            return 0;
        listed |= 1u << device;
        count++;
        const char *comma = strchr(entry, ',');
        entry = comma ? comma + 1 : NULL;
    }
    return count;
}

/* CUDA_VISIBLE_DEVICES is read only until the driver starts. */
int sim_device_count(void) {
    return started_in ? visible_at_start : count_visible();
}

int sim_init(void) {
    LOCKED;
    if (started_in)
        return sim_check_started();
    TRY(sim_setting("SIMCUDA_INIT_ERROR", CUDA_SUCCESS));
    visible_at_start = count_visible();
    if (!visible_at_start)
        return CUDA_ERROR_NO_DEVICE;
    init_memory();
    init_contexts();
    started_in = getpid();
    return CUDA_SUCCESS;
}

/* The driver does not survive a fork. */
int sim_check_started(void) {
    return started_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

int sim_check_device(int device) {
    TRY(sim_check_started());
    return device >= 0 && device < sim_device_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

/* An attribute that is not listed here is 0. */
static const int attributes[CU_DEVICE_ATTRIBUTE_MAX] = {
    [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = 9,
    [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = 132,
    [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = 32,
    [CU_DEVICE_ATTRIBUTE_CLOCK_RATE] = 1000000,
    [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE] = 1000000,
    [CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH] = 4096,
    [CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = 50 << 20,

    [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = 1024,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X] = 1024,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y] = 1024,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z] = 64,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X] = INT_MAX,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y] = 65535,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z] = 65535,
    [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR] = 2048,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR] = 32,
    [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK] = 65536,
    [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR] = 65536,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK] = 48 << 10,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = 48 << 10,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = 48 << 10,

    [CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING] = true,
    [CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY] = true,
    [CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS] = true,
    [CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED] = true,
};

int sim_attribute(CUdevice_attribute attribute) {
    if (attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)
        return !getenv("SIMCUDA_NO_POOLS");
    return attribute < CU_DEVICE_ATTRIBUTE_MAX ? attributes[attribute] : 0;
}
