/* Stream capture and its graphs, after "Stream Capture" in the CUDA programming guide. */
#include "internal.h"
#include <stdlib.h>

static __thread CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

/* ---- What is forbidden during a capture ---- */

/* Spoils a capture, and returns the status that the offending call should give. */
int invalidate(Graph *graph, int status) {
    graph->invalidated = true;
    return status;
}

/* Returns the capture that this stream would wait for implicitly, or NULL. */
static Graph *implicit_capture(Stream *stream) {
    if (!is_legacy(stream))
        return NULL;
    for (Stream *other = stream->context->streams; other; other = other->next) {
        if (other->capture && is_blocking(other))
            return other->capture;
    }
    return NULL;
}

int check_stream_usable(Stream *stream) {
    Graph *implicit = implicit_capture(stream);
    if (implicit)
        return invalidate(implicit, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (stream->capture && stream->capture->invalidated)
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    return CUDA_SUCCESS;
}

static bool began_in_this_thread(const Graph *graph) {
    return pthread_equal(graph->thread, pthread_self());
}

static bool forbids_unsafe_calls(const Graph *graph) {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return false;
    if (began_in_this_thread(graph))
        return graph->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return graph->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

/* The manual of cuThreadExchangeStreamCaptureMode has the rules for calls such as cudaMalloc. */
int check_unsafe_call(void) {
    for (Context *context = active_contexts; context; context = context->next) {
        for (Stream *stream = context->streams; stream; stream = stream->next) {
            if (stream->capture && forbids_unsafe_calls(stream->capture))
                return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        }
    }
    return CUDA_SUCCESS;
}

int sim_capture_exchange_mode(int *mode) {
    int earlier = thread_mode;
    thread_mode = *mode;
    *mode = earlier;
    return CUDA_SUCCESS;
}

/* ---- Beginning, joining and ending ---- */

static void add_member(Graph *graph, Stream *stream) {
    stream->capture = graph;
    stream->member = graph->member_count++;
    stream->progress = (Progress){0};
    graph->members[stream->member] = stream;
}

int sim_capture_begin(CUstream handle, int mode) {
    LOCKED;
    static unsigned long long last_id;
    Stream *stream = resolve(handle);
    if (is_legacy(stream))
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->capture)
        return CUDA_ERROR_ILLEGAL_STATE;
    Graph *graph = malloc(sizeof *graph);
    *graph = (Graph){.mode = mode, .thread = pthread_self(), .id = ++last_id};
    add_member(graph, stream);
    return CUDA_SUCCESS;
}

/* Makes a stream wait for a point in a capture, which draws the stream into that capture. */
int join_capture(Stream *stream, Graph *graph, const Progress *after) {
    if (graph->ended)
        return CUDA_ERROR_INVALID_VALUE;
    if (graph->invalidated)
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    if (is_legacy(stream))
        return invalidate(graph, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (stream->capture && stream->capture != graph) {
        stream->capture->invalidated = true;
        return invalidate(graph, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    }
    if (!stream->capture) {
        if (graph->member_count == MAX_CAPTURED_STREAMS)
            return CUDA_ERROR_NOT_SUPPORTED;
        add_member(graph, stream);
    }
    for (int i = 0; i < graph->member_count; i++) {
        if (stream->progress.nodes[i] < after->nodes[i])
            stream->progress.nodes[i] = after->nodes[i];
    }
    return CUDA_SUCCESS;
}

/* A capture succeeds only if its origin has waited for every node of every other stream. */
static int outcome(const Graph *graph) {
    if (graph->invalidated)
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    const Stream *origin = graph->members[0];
    for (int i = 0; i < graph->member_count; i++) {
        if (origin->progress.nodes[i] < graph->members[i]->progress.nodes[i])
            return CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    }
    return CUDA_SUCCESS;
}

int sim_capture_end(CUstream handle, CUgraph *captured) {
    LOCKED;
    Stream *stream = resolve(handle);
    Graph *graph = stream->capture;
    if (!graph)
        return CUDA_ERROR_ILLEGAL_STATE;
    if (stream != graph->members[0])
        return invalidate(graph, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    if (graph->mode != CU_STREAM_CAPTURE_MODE_RELAXED && !began_in_this_thread(graph))
        return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    for (int i = 0; i < graph->member_count; i++)
        graph->members[i]->capture = NULL;
    graph->ended = true;
    int status = outcome(graph);
    *captured = status ? NULL : graph;
    return status;
}

/* The id and the graph are optional. */
int sim_capture_status(CUstream handle, int *status, unsigned long long *id, CUgraph *graph) {
    LOCKED;
    Stream *stream = resolve(handle);
    if (implicit_capture(stream))
        return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    if (!stream->capture) {
        *status = CU_STREAM_CAPTURE_STATUS_NONE;
        return CUDA_SUCCESS;
    }
    *status = stream->capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                           : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (id)
        *id = stream->capture->id;
    if (graph)
        *graph = stream->capture;
    return CUDA_SUCCESS;
}

/* ---- Graphs ---- */

size_t sim_graph_size(CUgraph graph) {
    return graph->nodes.added;
}

static int replay(const Operation *node, CUstream handle) {
    switch (node->kind) {
    case OP_CALL:
        return sim_call(handle, node->call.function, node->call.argument);
    case OP_EXTERNAL_RECORD:
        return sim_event_record(node->event, handle, CU_EVENT_RECORD_DEFAULT);
    case OP_EXTERNAL_WAIT:
        return sim_event_wait(handle, node->event, CU_EVENT_WAIT_DEFAULT);
    default:
        return enqueue(resolve(handle), *node);
    }
}

int sim_graph_launch(CUgraph graph, CUstream handle) {
    LOCKED;
    for (Operation *node = graph->nodes.first; node; node = node->next)
        TRY(replay(node, handle));
    return CUDA_SUCCESS;
}
