/* Contexts, and each thread's stack of them. */
#include "internal.h"
#include <execinfo.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { TRACE_FRAMES = 12 };

Context *active_contexts;
static Context primaries[MAX_DEVICES];

void init_contexts(void) {
    for (int device = 0; device < MAX_DEVICES; device++)
        primaries[device].device = device;
}

static void trace_creation(int device) {
    void *frames[TRACE_FRAMES];
    fprintf(stderr, "simcuda: context created on device %d by\n", device);
    backtrace_symbols_fd(frames, backtrace(frames, TRACE_FRAMES), STDERR_FILENO);
}

/* This is the step that takes time and memory on a real GPU. */
static int activate(Context *context) {
    LOCKED;
    if (context->destroyed)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (context->active)
        return CUDA_SUCCESS;
    if (context->device == sim_setting("SIMCUDA_BUSY", CU_DEVICE_INVALID))
        return CUDA_ERROR_DEVICE_UNAVAILABLE;
    if (context->device == sim_setting("SIMCUDA_FULL", CU_DEVICE_INVALID))
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (getenv("SIMCUDA_TRACE"))
        trace_creation(context->device);
    context->active = true;
    context->legacy.context = context;
    context->next = active_contexts;
    active_contexts = context;
    return CUDA_SUCCESS;
}

CUcontext sim_primary(int device) {
    return &primaries[device];
}

bool sim_primary_is_active(int device) {
    return primaries[device].active;
}

int sim_primary_retain(int device) {
    TRY(sim_check_device(device));
    return activate(&primaries[device]);
}

/* The new context is not a primary one, and is pushed on the calling thread's stack. */
int sim_context_create(CUcontext *created, int device) {
    TRY(sim_check_device(device));
    Context *context = malloc(sizeof *context);
    *context = (Context){.device = device};
    int status = sim_push_current(context);
    if (status)
        free(context);
    else
        *created = context;
    return status;
}

static void deactivate(Context *context) {
    Context **link = &active_contexts;
    while (*link != context)
        link = &(*link)->next;
    *link = context->next;
    context->active = false;
}

/* The context leaves the top of this thread's stack, but stays current in any other thread. */
int sim_context_destroy(CUcontext context) {
    LOCKED;
    if (!context)
        return CUDA_ERROR_INVALID_VALUE;
    if (context->destroyed || context == sim_primary(context->device))
        return CUDA_ERROR_INVALID_CONTEXT;
    drain(context);
    free_memory_of(context);
    deactivate(context);
    context->destroyed = true;
    return context == sim_current() ? sim_pop_current(NULL) : CUDA_SUCCESS;
}

int sim_context_device(CUcontext context) {
    return context->device;
}

/* ---- The calling thread's stack ---- */

typedef struct Entry {
    struct Entry *below;
    Context *context;
} Entry;

static __thread Entry *top;

CUcontext sim_current(void) {
    return top ? top->context : NULL;
}

int sim_current_device(void) {
    return sim_current()->device;
}

int sim_check_current(void) {
    TRY(sim_check_started());
    if (!top)
        return CUDA_ERROR_INVALID_CONTEXT;
    return top->context->destroyed ? CUDA_ERROR_CONTEXT_IS_DESTROYED : CUDA_SUCCESS;
}

int sim_push_current(CUcontext context) {
    if (!context)
        return CUDA_ERROR_INVALID_VALUE;
    TRY(activate(context));
    Entry *entry = malloc(sizeof *entry);
    *entry = (Entry){.below = top, .context = context};
    top = entry;
    return CUDA_SUCCESS;
}

int sim_pop_current(CUcontext *popped) {
    Entry *entry = top;
    if (!entry)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (popped)
        *popped = entry->context;
    top = entry->below;
    free(entry);
    return CUDA_SUCCESS;
}

/* A context replaces the top of the stack. NULL pops the stack, unless it is empty. */
int sim_set_current(CUcontext context) {
    if (!context)
        return top ? sim_pop_current(NULL) : CUDA_SUCCESS;
    if (!top)
        return sim_push_current(context);
    TRY(activate(context));
    top->context = context;
    return CUDA_SUCCESS;
}
