/* Allocations.
 *
 * Device pointers lie in a range that the host cannot access, so a CPU read of one faults. Their
 * bytes are kept at the same offset in a second range. No address is ever used twice.
 */
#include "internal.h"
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

#define ARENA_SIZE ((size_t)1 << 38)
enum { PAGE = 4096, MEGABYTE = 1 << 20, DEFAULT_MEMORY_MB = 4096 };

typedef struct Block {
    struct Block *next;
    Allocation allocation;
} Block;

static char *device_arena;
static char *host_arena;
static size_t next_offset; /* Both arenas are unused from here on. */
static size_t used[MAX_DEVICES];
static Block *blocks;

static char *map_arena(int protection) {
    return mmap(NULL, ARENA_SIZE, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

void init_memory(void) {
    device_arena = map_arena(PROT_NONE);
    host_arena = map_arena(PROT_READ | PROT_WRITE);
}

static bool contains(const char *start, size_t size, const void *pointer) {
    return (uintptr_t)pointer - (uintptr_t)start < size;
}

/* Returns the place where the simulator can read and write what a pointer refers to. */
char *bytes_at(const void *pointer) {
    if (contains(device_arena, ARENA_SIZE, pointer))
        return host_arena + ((const char *)pointer - device_arena);
    return (char *)pointer;
}

size_t sim_capacity(void) {
    return (size_t)sim_setting("SIMCUDA_MEMORY_MB", DEFAULT_MEMORY_MB) * MEGABYTE;
}

size_t sim_used(int device) {
    return used[device];
}

/* Memory that CUDA did not allocate is pageable. */
Allocation sim_allocation_at(const void *pointer) {
    LOCKED;
    for (Block *block = blocks; block; block = block->next) {
        if (contains(block->allocation.start, block->allocation.size, pointer))
            return block->allocation;
    }
    return (Allocation){.kind = SIM_PAGEABLE, .device = CU_DEVICE_INVALID};
}

/* ---- Allocating ---- */

static size_t round_up(size_t value, size_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

static Allocation describe(MemoryKind kind, Context *context, size_t size) {
    return (Allocation){.kind = kind, .device = context->device, .context = context, .size = size};
}

static int add_block(Allocation allocation) {
    if (allocation.kind == SIM_DEVICE) {
        if (used[allocation.device] + allocation.size > sim_capacity())
            return CUDA_ERROR_OUT_OF_MEMORY;
        used[allocation.device] += allocation.size;
    }
    Block *block = malloc(sizeof *block);
    *block = (Block){.next = blocks, .allocation = allocation};
    blocks = block;
    return CUDA_SUCCESS;
}

/* Gives an address to an allocation whose other fields are filled in. */
static int allocate(void **pointer, Allocation allocation) {
    if (!allocation.size) {
        *pointer = NULL;
        return CUDA_SUCCESS;
    }
    size_t end = next_offset + round_up(allocation.size, PAGE);
    if (end > ARENA_SIZE)
        return CUDA_ERROR_OUT_OF_MEMORY;
    allocation.start = (allocation.kind == SIM_DEVICE ? device_arena : host_arena) + next_offset;
    TRY(add_block(allocation));
    next_offset = end;
    *pointer = allocation.start;
    return CUDA_SUCCESS;
}

int sim_alloc(void **pointer, size_t size, MemoryKind kind) {
    LOCKED;
    TRY(check_unsafe_call());
    return allocate(pointer, describe(kind, sim_current(), size));
}

int sim_alloc_async(void **pointer, size_t size, int device) {
    LOCKED;
    return allocate(pointer, describe(SIM_DEVICE, sim_primary(device), size));
}

/* Reserves virtual addresses, which hold no memory until they are mapped. */
int sim_reserve(void **pointer, size_t size, size_t alignment) {
    LOCKED;
    uintptr_t base = (uintptr_t)device_arena;
    size_t offset = round_up(base + next_offset, alignment) - base;
    if (offset + size > ARENA_SIZE)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *pointer = device_arena + offset;
    next_offset = offset + size;
    return CUDA_SUCCESS;
}

/* The bytes belong to the address, so memory that is mapped twice is not shared. */
int sim_map(void *start, size_t size, int device) {
    LOCKED;
    Allocation mapped = describe(SIM_DEVICE, sim_primary(device), size);
    mapped.start = start;
    return add_block(mapped);
}

/* ---- Freeing. Freed memory is wiped, so that a use after the free gives zeros. ---- */

static int remove_block(void *start, Allocation *removed) {
    for (Block **link = &blocks; *link; link = &(*link)->next) {
        Block *block = *link;
        if (block->allocation.start != start)
            continue;
        *removed = block->allocation;
        if (removed->kind == SIM_DEVICE)
            used[removed->device] -= removed->size;
        *link = block->next;
        free(block);
        return CUDA_SUCCESS;
    }
    return CUDA_ERROR_INVALID_VALUE;
}

/* All the work on the memory's GPU runs first. */
static int free_now(void *pointer) {
    Allocation freed;
    TRY(remove_block(pointer, &freed));
    for (Context *context = active_contexts; context; context = context->next) {
        if (context->device == freed.device)
            drain(context);
    }
    madvise(bytes_at(pointer), freed.size, MADV_DONTNEED);
    return CUDA_SUCCESS;
}

int sim_free(void *pointer) {
    LOCKED;
    TRY(check_unsafe_call());
    return pointer ? free_now(pointer) : CUDA_SUCCESS;
}

/* Freeing runs queued work, which may change the list, so each search starts from the top. */
void free_memory_of(Context *context) {
    Block *block = blocks;
    while (block) {
        if (block->allocation.context == context) {
            free_now(block->allocation.start);
            block = blocks;
        } else {
            block = block->next;
        }
    }
}

/* The memory is wiped in stream order. */
int sim_free_async(void *pointer, CUstream handle) {
    LOCKED;
    Stream *stream = resolve(handle);
    if (!pointer)
        return CUDA_SUCCESS;
    Allocation freed;
    TRY(remove_block(pointer, &freed));
    sim_fill(pointer, 0, sizeof(char), freed.size, stream);
    return CUDA_SUCCESS;
}
