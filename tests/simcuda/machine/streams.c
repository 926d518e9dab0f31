/* Streams, and the work that waits in them.
 *
 * Work runs as late as CUDA's ordering rules allow, so a missing wait shows as stale data.
 * Kernels are counted, not run.
 */
#include "internal.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DEFAULT_CALLBACK_MS = 2, MICROSECONDS_PER_MS = 1000 };

static long launches[MAX_DEVICES];
static long host_syncs;

long sim_launches(int device) {
    return launches[device];
}

long sim_host_syncs(void) {
    return host_syncs;
}

void count_host_sync(void) {
    host_syncs++;
}

/* ---- Handles ---- */

/* A thread has a default stream of its own in each context where it has asked for one. */
typedef struct ThreadStream {
    struct ThreadStream *next;
    Stream *stream;
} ThreadStream;

static __thread ThreadStream *thread_streams;

static Stream *new_stream(Context *context, unsigned flags) {
    Stream *stream = malloc(sizeof *stream);
    *stream = (Stream){.next = context->streams, .context = context, .flags = flags};
    context->streams = stream;
    return stream;
}

static Stream *per_thread_stream(Context *context) {
    for (ThreadStream *entry = thread_streams; entry; entry = entry->next) {
        if (entry->stream->context == context)
            return entry->stream;
    }
    ThreadStream *entry = malloc(sizeof *entry);
    entry->next = thread_streams;
    entry->stream = new_stream(context, CU_STREAM_DEFAULT);
    thread_streams = entry;
    return entry->stream;
}

bool sim_is_default_stream(CUstream handle) {
    return !handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
}

/* Returns the stream that a handle stands for. A default stream is the current context's. */
Stream *resolve(CUstream handle) {
    if (handle == CU_STREAM_PER_THREAD)
        return per_thread_stream(sim_current());
    if (sim_is_default_stream(handle))
        return &sim_current()->legacy;
    if (handle->destroyed || handle->context->destroyed)
        undefined_behaviour("a stream was used after it was destroyed");
    return handle;
}

bool is_legacy(const Stream *stream) {
    return stream == &stream->context->legacy;
}

bool is_blocking(const Stream *stream) {
    return !(stream->flags & CU_STREAM_NON_BLOCKING);
}

int sim_stream_create(CUstream *created, unsigned flags) {
    LOCKED;
    *created = new_stream(sim_current(), flags);
    return CUDA_SUCCESS;
}

/* Work that is already queued on the stream still runs. */
int sim_stream_destroy(CUstream handle) {
    LOCKED;
    resolve(handle)->destroyed = true;
    return CUDA_SUCCESS;
}

CUcontext sim_stream_context(CUstream handle) {
    LOCKED;
    return resolve(handle)->context;
}

int sim_stream_device(CUstream handle) {
    return sim_stream_context(handle)->device;
}

unsigned sim_stream_flags(CUstream handle) {
    LOCKED;
    return resolve(handle)->flags;
}

/* ---- Running work ---- */

static void fill(char *target, unsigned value, size_t width, size_t count) {
    if (width == 1) {
        memset(target, value, count);
        return;
    }
    for (size_t i = 0; i < count; i++)
        memcpy(target + i * width, &value, width);
}

static void perform(const Operation *work) {
    switch (work->kind) {
    case OP_WAIT:
        run_until(work->wait);
        break;
    case OP_COPY:
        memmove(bytes_at(work->copy.target), bytes_at(work->copy.source), work->copy.size);
        if (work->copy.owns_source)
            free((void *)work->copy.source);
        break;
    case OP_FILL:
        fill(bytes_at(work->fill.target), work->fill.value, work->fill.width, work->fill.count);
        break;
    case OP_CALL:
        work->call.function(work->call.argument);
        break;
    default:
        break;
    }
}

void run_until(Position position) {
    Stream *stream = position.stream;
    while (stream->done < position.count) {
        Operation *operation = stream->queue.first;
        perform(operation);
        stream->queue.first = operation->next;
        if (!stream->queue.first)
            stream->queue.last = NULL;
        stream->done++;
        free(operation);
    }
}

Position end_of(Stream *stream) {
    return (Position){.stream = stream, .count = stream->queue.added};
}

void drain(Context *context) {
    run_until(end_of(&context->legacy));
    for (Stream *stream = context->streams; stream; stream = stream->next)
        run_until(end_of(stream));
}

/* ---- Queueing work ---- */

void append(Queue *queue, Operation operation) {
    Operation *added = malloc(sizeof *added);
    *added = operation;
    added->next = NULL;
    if (queue->last)
        queue->last->next = added;
    else
        queue->first = added;
    queue->last = added;
    queue->added++;
}

static void follow(Stream *stream, Stream *leader) {
    if (leader->done < leader->queue.added)
        append(&stream->queue, (Operation){.kind = OP_WAIT, .wait = end_of(leader)});
}

/* A context's legacy stream and its blocking streams wait for each other. */
static void add_implicit_waits(Stream *stream) {
    if (is_legacy(stream)) {
        for (Stream *other = stream->context->streams; other; other = other->next) {
            if (is_blocking(other))
                follow(stream, other);
        }
    } else if (is_blocking(stream)) {
        follow(stream, &stream->context->legacy);
    }
}

/* Adds an operation to a stream, or to its graph if the stream is being captured. */
int enqueue(Stream *stream, Operation operation) {
    TRY(check_stream_usable(stream));
    if (stream->capture) {
        stream->progress.nodes[stream->member]++;
        append(&stream->capture->nodes, operation);
        return CUDA_SUCCESS;
    }
    if (operation.kind == OP_KERNEL)
        launches[stream->context->device]++;
    if (operation.kind == OP_COPY)
        count_if_staged(operation.copy.target, operation.copy.source);
    add_implicit_waits(stream);
    append(&stream->queue, operation);
    return CUDA_SUCCESS;
}

int sim_launch(CUstream handle) {
    LOCKED;
    Stream *stream = resolve(handle);
    if (stream->context != sim_current())
        return CUDA_ERROR_INVALID_HANDLE;
    return enqueue(stream, (Operation){.kind = OP_KERNEL});
}

/* ---- Waiting on the host ---- */

int finish(Stream *stream) {
    if (stream->capture)
        return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    TRY(enqueue(stream, (Operation){.kind = OP_MARKER})); /* This adds the implicit waits. */
    count_host_sync();
    run_until(end_of(stream));
    return CUDA_SUCCESS;
}

int sim_stream_sync(CUstream handle) {
    LOCKED;
    return finish(resolve(handle));
}

int sim_context_sync(void) {
    LOCKED;
    Context *context = sim_current();
    for (Stream *stream = context->streams; stream; stream = stream->next) {
        if (stream->capture)
            return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    count_host_sync();
    drain(context);
    return CUDA_SUCCESS;
}

/* ---- Host functions ---- */

static void run_due(Stream *stream) {
    run_until((Position){.stream = stream, .count = stream->due});
}

/* A host function has to run even if nobody waits for its stream, so this thread sees to it. */
static void *run_host_functions(void *unused) {
    long delay_ms = sim_setting("SIMCUDA_CALLBACK_MS", DEFAULT_CALLBACK_MS);
    while (true) {
        usleep(delay_ms * MICROSECONDS_PER_MS);
        LOCKED;
        for (Context *context = active_contexts; context; context = context->next) {
            run_due(&context->legacy);
            for (Stream *stream = context->streams; stream; stream = stream->next)
                run_due(stream);
        }
    }
    return NULL;
}

int sim_call(CUstream handle, CUhostFn function, void *argument) {
    LOCKED;
    static pthread_t runner;
    if (!runner)
        pthread_create(&runner, NULL, run_host_functions, NULL);
    Stream *stream = resolve(handle);
    Operation call = {.kind = OP_CALL, .call = {.function = function, .argument = argument}};
    int status = enqueue(stream, call);
    stream->due = stream->queue.added;
    return status;
}
